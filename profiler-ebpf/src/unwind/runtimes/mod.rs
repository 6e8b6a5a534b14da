//! Walks the frames that an interpreter keeps for itself. Userspace finds the interpreter in a
//! process, and later merges these frames with the native ones.
//!
//! To add a runtime, write a module with an `ID` and a `step` like those of [`php`], and add its arm
//! to the `match` in [`RuntimeWalk::step`].

pub mod php;

use bytemuck::Zeroable;

use super::Memory;
use crate::abi::{
    Interpreter, MAX_RUNTIME_FRAME_BYTES, MAX_USER_FRAMES, NAME_BYTES, RuntimeFramesHeader,
    UnwindError, WalkEnd, record_kind,
};
use crate::barrier;

/// The most steps in one walk.
pub const MAX_STEPS: u32 = MAX_USER_FRAMES as u32;

/// Room for the frames, and for the last of them to run past the limit.
const BUFFER_BYTES: usize = MAX_RUNTIME_FRAME_BYTES + 3 * NAME_BYTES;

/// What a runtime remembers from one step to the next. It is all zeros before the first step.
#[derive(Clone, Copy, Default, Zeroable)]
pub struct Cursor {
    pub is_started: bool,
    /// The address of the frame that the next step reads.
    pub next: u64,
}

/// What one step of a runtime found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuntimeStep {
    /// A frame of the user's program, with its [`crate::abi::frame_flag`] bits. `class` and `name`
    /// are the addresses of C strings, or 0 for none.
    Frame { flags: u8, class: u64, name: u64 },
    /// A frame that is internal to the runtime, and is not shown.
    Hidden,
    /// There are no more frames.
    Root,
}

/// The record that a walk fills in, as it goes into the ring.
#[repr(C)]
#[derive(Zeroable)]
pub struct RuntimeFramesRecord {
    pub header: RuntimeFramesHeader,
    frames: [u8; BUFFER_BYTES],
}

/// A walk of one runtime's stack. The BPF program keeps it in a per-CPU map and calls
/// [`Self::begin`] and [`Self::step`]. Userspace calls [`Self::run`].
#[derive(Zeroable)]
pub struct RuntimeWalk {
    interpreter: Interpreter,
    cursor: Cursor,
    /// How many bytes of the record's frames are in use.
    pub length: usize,
    pub record: RuntimeFramesRecord,
}

impl RuntimeWalk {
    /// Walks the whole stack, for the sample taken at `time`.
    pub fn run(interpreter: &Interpreter, time: u64, memory: &mut impl Memory) -> Self {
        let mut walk = Self::zeroed();
        walk.begin(interpreter, time);
        for _ in 0..MAX_STEPS {
            if !walk.step(memory) {
                break;
            }
        }
        walk
    }

    /// The frames found so far, in the format that [`RuntimeFramesHeader`] describes.
    pub fn frames(&self) -> &[u8] {
        &self.record.frames[..self.length]
    }

    #[inline(always)]
    pub fn begin(&mut self, interpreter: &Interpreter, time: u64) {
        self.record.header = RuntimeFramesHeader {
            kind: record_kind::RUNTIME_FRAMES.into(),
            // This stands if the walk runs out of steps.
            walk_end: WalkEnd::Failed(UnwindError::TooDeep).to_byte().into(),
            time,
            evaluator: interpreter.evaluator,
        };
        (self.interpreter, self.cursor, self.length) = (*interpreter, Cursor::default(), 0);
    }

    /// Adds at most one frame to the record. Returns whether the walk goes on.
    #[inline(always)]
    pub fn step(&mut self, memory: &mut impl Memory) -> bool {
        let found = match self.interpreter.language {
            php::ID => php::step(&self.interpreter, &mut self.cursor, memory),
            _ => Ok(RuntimeStep::Root),
        };
        let end = match found {
            Ok(RuntimeStep::Frame { flags, class, name }) => {
                match self.push_frame(flags, class, name, memory) {
                    Ok(()) => return true,
                    Err(error) => WalkEnd::Failed(error),
                }
            }
            Ok(RuntimeStep::Hidden) => return true,
            Ok(RuntimeStep::Root) => WalkEnd::Root,
            Err(error) => WalkEnd::Failed(error),
        };
        self.record.header.walk_end = end.to_byte().into();
        false
    }

    #[inline(always)]
    fn push_frame(
        &mut self,
        flags: u8,
        class: u64,
        name: u64,
        memory: &mut impl Memory,
    ) -> Result<(), UnwindError> {
        let start = barrier(self.length);
        if start >= MAX_RUNTIME_FRAME_BYTES {
            return Err(UnwindError::TooDeep);
        }
        self.record.frames[start] = flags;
        let after_class = self.copy_string(start + 1, class, memory)?;
        self.length = self.copy_string(after_class, name, memory)?;
        Ok(())
    }

    /// Copies the C string at `address` to `offset` in the frames, and returns the offset after its
    /// NUL. Address 0 gives an empty string.
    #[inline(always)]
    fn copy_string(
        &mut self,
        offset: usize,
        address: u64,
        memory: &mut impl Memory,
    ) -> Result<usize, UnwindError> {
        let offset = barrier(offset);
        if offset > BUFFER_BYTES - NAME_BYTES {
            return Err(UnwindError::TooDeep);
        }
        let into = self.record.frames.get_mut(offset..).and_then(<[u8]>::first_chunk_mut);
        let into: &mut [u8; NAME_BYTES] = into.ok_or(UnwindError::TooDeep)?;
        into[0] = 0;
        if address == 0 {
            return Ok(offset + 1);
        }
        Ok(offset + memory.read_string(address, into).ok_or(UnwindError::BadRuntimeFrame)?)
    }
}
