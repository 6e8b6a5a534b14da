//! Walks an interpreter's own frames. Userspace finds the interpreter, and later puts its frames
//! among the native ones. A language is one file here, and one in userspace's `unwind/interpreters`.

mod php;

use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_ebpf::config::NAME_BYTES;
use profiler_ebpf::tables::{Interpreter, language};
use profiler_ebpf::wire::{InterpretedHeader, MAX_INTERPRETED_BYTES, kind};

use crate::kernel::{fresh, on_this_cpu, opaque};
use crate::ring;

#[map]
static INTERPRETED: PerCpuArray<Walk> = PerCpuArray::with_max_entries(1, 0);

pub struct Walk {
    interpreter: Interpreter,
    /// The address of the frame that comes next.
    next: u64,
    length: usize,
    record: Record,
}

#[repr(C)]
struct Record {
    header: InterpretedHeader,
    frames: [u8; MAX_INTERPRETED_BYTES + 3 * NAME_BYTES],
}

#[inline(never)]
pub fn send_frames(interpreter: &Interpreter, time: u64) {
    if interpreter.language == language::NONE {
        return;
    }
    let Some(walk) = on_this_cpu(&INTERPRETED) else { return };
    let Interpreter { evaluator, .. } = *interpreter;
    walk.record.header =
        InterpretedHeader { kind: kind::INTERPRETED.into(), is_whole: 0, time, evaluator };
    (walk.interpreter, walk.length) = (*interpreter, 0);
    if interpreter.language == language::PHP {
        php::walk(walk);
    }
    if walk.length > 0 {
        let bytes = size_of::<InterpretedHeader>() + fresh(&walk.length);
        ring::send_or_count(&walk.record, bytes, false);
    }
}

impl Walk {
    /// Adds a frame, given the addresses of its two strings, or 0 for none. Returns whether they
    /// could be read, and there was room.
    #[inline(always)]
    fn add(&mut self, bits: u8, class: u64, name: u64) -> bool {
        let start = opaque(self.length);
        if start >= MAX_INTERPRETED_BYTES {
            return false;
        }
        self.record.frames[start] = bits;
        let end = self.copy(start + 1, class).and_then(|at| self.copy(at, name));
        end.map(|end| self.length = end).is_some()
    }

    #[inline(always)]
    fn copy(&mut self, at: usize, string: u64) -> Option<usize> {
        let at = opaque(at);
        if at > MAX_INTERPRETED_BYTES + 2 * NAME_BYTES {
            return None;
        }
        self.record.frames[at] = 0;
        if string == 0 {
            return Some(at + 1);
        }
        let into = self.record.frames.as_mut_ptr().wrapping_add(at).cast();
        // SAFETY: the helper checks the address, and there is room as checked above.
        let length =
            unsafe { generated::bpf_probe_read_user_str(into, NAME_BYTES as u32, string as _) };
        (length > 0).then(|| at + length as usize)
    }
}
