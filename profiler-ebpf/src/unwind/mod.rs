//! One step up a user stack, as a pure function: it knows nothing of where memory comes from, so
//! the BPF program and userspace both call it.

mod rule;
mod step;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};

pub use rule::{Rule, base};
pub use step::step;

/// The instruction set of the code being walked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    X86_64,
    /// A 32-bit program on an x86-64 kernel. It is walked by frame pointers alone.
    X86,
    Arm64,
}

/// Stands for a frame that is known to be there, and whose address is not.
pub const SKIPPED_FRAME: u64 = 1;

/// The registers that a walk needs, as they are in one frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// arm64's link register. On x86-64, `rbx`, from which the dynamic linker finds its frame.
    pub extra: u64,
    pub flags: u64,
}

impl Registers {
    /// `pc` is the next instruction to run, and not a return address.
    pub const INTERRUPTED: u64 = 1;
    /// This is the innermost frame, of which every register is known.
    pub const SAMPLED: u64 = 2;
    /// On arm64, a frame record does not say where its function's frame ends.
    pub const SP_UNKNOWN: u64 = 4;

    /// An address within the instruction that this frame is at. A return address points past its
    /// call, which may be the next function's first byte.
    #[inline(always)]
    pub fn instruction(&self) -> u64 {
        self.pc.wrapping_sub(!self.flags & Self::INTERRUPTED)
    }

    /// The address to show. A signal handler returns to the very start of its trampoline.
    #[inline(always)]
    pub fn shown(&self, rule: &Rule) -> u64 {
        if rule.base == base::SIGNAL { self.pc } else { self.instruction() }
    }
}

/// The thread being walked.
pub trait Thread {
    /// The eight bytes of its stack at `address`, which is a multiple of eight.
    fn word(&mut self, address: u64) -> Option<u64>;
    /// A register of the innermost frame, by its place in the kernel's `pt_regs`.
    fn register(&mut self, index: u8) -> Option<u64>;
}

/// Why a walk stopped.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WalkEnd {
    /// The outermost frame says that it has no caller, or the task has no user stack.
    Root = 0,
    /// The frame pointer was zero, which start code sets, and other code may by chance.
    ZeroFramePointer = 1,
    TooDeep = 2,
    /// The next frame could not be read, or cannot be a frame.
    Lost = 3,
    /// The kernel lacks a rule, and has sent the stack for userspace to go on with.
    Deferred = 4,
}

impl WalkEnd {
    pub fn from_wire(byte: u8) -> Self {
        [Self::Root, Self::ZeroFramePointer, Self::TooDeep, Self::Deferred]
            .into_iter()
            .find(|end| *end as u8 == byte)
            .unwrap_or(Self::Lost)
    }
}
