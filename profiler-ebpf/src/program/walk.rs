//! The walk up the user half of a stack.

use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_ebpf::unwind::{Memory, Registers, WalkEnd, step};
use profiler_ebpf::wire::MAX_USER_FRAMES;

use crate::arch;
use crate::kernel::{Loop, Typed, on_this_cpu, opaque};
use crate::sample::Record;

/// The smallest page size. A read that stays within a page succeeds or fails as a whole.
const WINDOW_BYTES: u64 = 4096;

/// The walk's state is in a map and not on the stack so that the verifier, which tracks the stack
/// alone, sees each round as the same.
#[map]
static WALK: PerCpuArray<State> = PerCpuArray::with_max_entries(1, 0);

struct State {
    registers: Registers,
    is_32_bit: u64,
    window: Window,
}

/// A copy of the stack from `start` to the end of its page. One read serves many frames.
struct Window {
    start: u64,
    length: u64,
    words: [u64; WINDOW_BYTES as usize / 8],
}

impl Memory for Window {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        if address.wrapping_sub(self.start) >= self.length {
            let length = WINDOW_BYTES - (opaque(address as usize) as u64 & (WINDOW_BYTES - 1));
            self.length = 0;
            let into = self.words.as_mut_ptr().cast();
            // SAFETY: the helper checks the address, and `length` is at most the window's size.
            if unsafe { generated::bpf_probe_read_user(into, length as u32, address as _) } != 0 {
                return None;
            }
            (self.start, self.length) = (address, length);
        }
        let index = opaque((address.wrapping_sub(self.start) / 8) as usize);
        Some(self.words[index % self.words.len()])
    }
}

struct Walk<'a> {
    state: &'a mut State,
    record: &'a mut Record,
}

impl Loop for Walk<'_> {
    #[inline(always)]
    fn round(&mut self) -> bool {
        let Self { state, record } = self;
        let index = opaque(record.frame_count());
        let Some(frame) = record.frames.get_mut(index) else { return false };
        *frame = state.registers.pc;
        record.header.user_frames += 1;
        let caller = match (state.is_32_bit != 0, arch::COMPAT) {
            (false, _) => step(arch::NATIVE, state.registers, &mut state.window),
            (true, Some(isa)) => step(isa, state.registers, &mut state.window),
            (true, None) => Err(WalkEnd::Lost),
        };
        match caller {
            Ok(caller) => state.registers = caller,
            Err(end) => record.header.walk_end = end as u8,
        }
        caller.is_ok()
    }
}

/// Adds the user frames to `record`, starting from the registers in the interrupt or syscall frame.
#[inline(always)]
pub fn user_half(saved: Typed, record: &mut Record) {
    let Some(state) = on_this_cpu(&WALK) else { return };
    state.registers = arch::registers(saved);
    state.is_32_bit = arch::is_32_bit(saved).into();
    state.window.length = 0;
    // Stands unless a step fails first.
    record.header.walk_end = WalkEnd::TooDeep as u8;
    Walk { state, record }.repeat(MAX_USER_FRAMES as u32);
}
