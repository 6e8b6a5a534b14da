//! What userspace tells the BPF program about a process's language runtimes, and the frames that it
//! gets back.

use bytemuck::{Pod, Zeroable};

use super::WalkEnd;
use crate::unwind::VariablePath;

/// The capacity of the `RUNTIMES` map.
pub const MAX_RUNTIME_PROCESSES: u32 = 2048;
/// How many runtimes of one process a walk follows.
pub const MAX_RUNTIMES: usize = 2;
/// How many ranges of code one runtime can register.
pub const MAX_RANGES: usize = 4;
/// Of more runtime frames than this, the innermost are kept.
pub const MAX_RUNTIME_FRAMES: usize = 1024;
/// The length of the arrays of programs. A runtime's id is its index in them.
pub const MAX_RUNTIME_PROGRAMS: u32 = 16;
/// The index of the program that has the steps of every runtime.
pub const EVERY_RUNTIME: u32 = 0;

/// One runtime in one process. Its addresses count from `load_bias`, so that one inspection of a file
/// can serve every process that maps it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct RuntimeInstance {
    /// The `ID` of one of the modules in [`crate::unwind::runtimes`], or 0 for an unused slot.
    pub walker: u32,
    /// How many of the first `ranges` are an interpreter's evaluator. Each native call to an
    /// evaluator runs a group of frames that ends with a [`frame_flag::ENTRY`].
    pub evaluator_ranges: u32,
    /// The sequence number of the mapping that has the first range. A forked child shares it.
    pub sequence: u64,
    pub load_bias: u64,
    /// The start and the size of each range of code whose frames go to the runtime's step.
    pub ranges: [[u64; 2]; MAX_RANGES],
    /// The variable at which a walk of the runtime's frames starts.
    pub state: VariablePath,
    /// One more variable, whose meaning each runtime's module gives.
    pub other: VariablePath,
    /// Each runtime's module lays its own struct of offsets over the first of these.
    pub layout: [u64; 21],
}

impl RuntimeInstance {
    #[inline(always)]
    pub fn layout<Layout: Pod>(&self) -> &Layout {
        const { assert!(size_of::<Layout>().is_multiple_of(8)) };
        // A cast from whole words needs no check at run time, whose panic BPF would not allow.
        &bytemuck::cast_slice(&self.layout[..size_of::<Layout>() / 8])[0]
    }

    pub fn with_layout<Layout: Pod>(mut self, layout: Layout) -> Self {
        bytemuck::bytes_of_mut(&mut self.layout)[..size_of::<Layout>()]
            .copy_from_slice(bytemuck::bytes_of(&layout));
        self
    }

    /// Whether the range with this index holds `address`.
    #[inline(always)]
    pub fn range_holds(&self, index: usize, address: u64) -> bool {
        let [start, size] = self.ranges[index];
        address.wrapping_sub(self.load_bias).wrapping_sub(start) < size
    }

    /// Whether the runtime's frames are native ones, in the generated code of its ranges.
    pub fn is_jit(&self) -> bool {
        self.evaluator_ranges == 0
    }

    /// An address in the runtime's own code.
    pub fn first_address(&self) -> u64 {
        self.load_bias.wrapping_add(self.ranges[0][0])
    }
}

/// A value of the `RUNTIMES` map, whose key is a pid. New mappings do not make it invalid.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProcessRuntimes {
    /// See [`super::Generation::process_key`]. Userspace leaves this 0, so that it need not wait for
    /// a sample to learn it, and the first sample fills it in.
    pub process_key: u64,
    /// The index of the program that walks this process.
    pub program: u64,
    pub instances: [RuntimeInstance; MAX_RUNTIMES],
}

/// One call of a function of a runtime. It has no name: userspace resolves each function once.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct RuntimeFrame {
    /// The address of the runtime's description of the function.
    pub id: u64,
    /// Whatever else the name is made from, such as the address of a class.
    pub owner: u64,
    /// Differs between two functions of one process, even if the second has the address of the first.
    pub check: u64,
    /// Where in the function the call is, such as a line or the index of a bytecode, or 0 if that is
    /// not known.
    pub position: u32,
    /// How many native frames the walk had found before this one.
    pub native_depth: u16,
    /// The frame's type, as an index into [`RuntimeWalkState::slots`].
    pub slot: u8,
    /// The [`frame_flag`] bits.
    pub flags: u8,
}

impl RuntimeFrame {
    /// A frame that is known to be there, but whose function cannot be told. No function has its check value.
    pub const UNKNOWN: Self =
        Self { id: 2, owner: 2, check: 0, position: 0, native_depth: 0, slot: 0, flags: 0 };
}

/// The bits of [`RuntimeFrame::flags`].
pub mod frame_flag {
    /// The frame is the outermost of those that one native call to the evaluator runs.
    pub const ENTRY: u8 = 1;
    /// A run of such frames is listed outermost first, and is run by the same native call as the
    /// frame before it. A runtime gives these where its links lead from caller to callee.
    pub const REVERSED: u8 = 2;
    /// A native function implements the frame, and `position` is the low half of its address or 0.
    pub const NATIVE: u8 = 4;
    /// An earlier walk has had this function, so nothing of it needs to be sent.
    pub const SEEN_BEFORE: u8 = 8;
    /// The frame says only what kind of code this is, so a JIT symbol for its address is shown instead if there is one.
    pub const KIND_ONLY: u8 = 16;
    /// A deferred walk found the function by addresses alone. Code that is made from strings, again and again, may have
    /// taken all of those since the sample, so a function is shown only if it comes from a file.
    pub const LATE: u8 = 32;
}

/// What a runtime remembers from one step to the next. It is all zeros before the first step, and each
/// runtime's module lays its own struct over it.
pub type Cursor = [u64; 11];

/// How far a walk has come through the frames of one runtime.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct RuntimeSlot {
    pub instance: RuntimeInstance,
    pub cursor: Cursor,
    /// Nonzero while the runtime may have more frames.
    pub is_open: u32,
    /// Why the walk of its frames stopped, as [`WalkEnd::to_byte`] gives it.
    pub walk_end: u32,
}

impl RuntimeSlot {
    pub fn end(&self) -> WalkEnd {
        WalkEnd::from_byte(self.walk_end as u8)
    }
}

/// The state of a walk through a process that has runtimes. It is also the start of the record that
/// comes before such a sample in the ring, so that userspace can go on from where the kernel stopped.
/// The [`RuntimeFrame`]s follow it, innermost first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct RuntimeWalkState {
    pub kind: u32,
    pub frame_count: u32,
    /// The time of the sample that the frames belong to.
    pub time: u64,
    pub thread_pointer: u64,
    /// One more than the index of the slot whose runtime takes the next step, or 0 for none.
    pub active_slot: u32,
    /// The index of the range that holds the present native frame.
    pub active_range: u32,
    /// Nonzero once the native walk has ended.
    pub has_native_ended: u32,
    /// How many slots have been given their turn since then.
    pub drained_slots: u32,
    pub slots: [RuntimeSlot; MAX_RUNTIMES],
}

/// A text or a table in a process's memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Span {
    pub start: u64,
    pub bytes: u32,
    /// The size of one character or entry.
    pub width: u32,
}

impl Span {
    #[inline(always)]
    pub fn new(start: u64, bytes: u64) -> Self {
        Self { start, bytes: bytes.min(u32::MAX.into()) as u32, width: 1 }
    }
}

/// The texts and tables of one function. Each runtime's module says what each index holds.
pub type Spans = [Span; 5];

/// A longer span is left for userspace to read from the live process.
pub const MAX_SPAN_BYTES: usize = 4096;

/// A copy of a piece of memory that describes a function that no sample has had yet. A runtime may free a
/// function, or exit, before userspace can look at it. The record ends with the copy.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RuntimeMemoryRecord {
    pub kind: u64,
    /// The time of the sample that has the function.
    pub time: u64,
    pub start: u64,
    pub bytes: [u8; MAX_SPAN_BYTES],
}
