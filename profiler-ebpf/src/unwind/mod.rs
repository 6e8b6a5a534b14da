//! The steps of a stack walk, as pure functions over [`Memory`]. They do not know where the memory
//! comes from, so the BPF program, the userspace unwinder and the tests all run the same code.
//!
//! A [`Walk`] looks at the address of each frame. If a runtime has registered that address, the frame
//! goes to the runtime's step in [`runtimes`]. Otherwise [`native`] unwinds it by rules and frame pointers.

pub mod call_site;
pub mod labels;
mod memory;
pub mod native;
mod rule;
pub mod runtimes;
mod saved;
#[cfg(test)]
mod tests;
mod variable;
mod walk;

use bytemuck::{Pod, Zeroable};

pub use memory::{Memory, SampledRegisters};
pub use rule::{CodeWithoutRule, Rule, RuleRow, base, detail};
pub use saved::SavedPlaces;
pub use variable::VariablePath;
pub use walk::{Thread, Walk};

/// The instruction set of the code being walked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    X86_64,
    /// A 32-bit program on an x86-64 kernel. It is walked by frame pointers alone.
    X86,
    Arm64,
}

/// Takes the place of the address of a frame that is known to exist, but whose address is lost.
pub const SKIPPED_FRAME: u64 = 1;

/// The registers that a walk needs, with the values that they have in one frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// On arm64, the link register. On x86-64, `rbx`, which the dynamic linker uses to find its
    /// frame.
    pub extra: u64,
    pub flags: u64,
}

impl Registers {
    /// The flag that says that `pc` is the next instruction to run, and not a return address.
    pub const INTERRUPTED: u64 = 1;
    /// The flag for the innermost frame.
    pub const SAMPLED: u64 = 2;
    /// The flag that says that `sp` is not valid. It is set on arm64 after a step by frame pointer,
    /// because a frame record there may be anywhere in its function's frame.
    pub const SP_UNKNOWN: u64 = 4;
    /// The flag with which a runtime's step says that the caller is in its code too, and so is its next frame.
    pub const IN_RUNTIME: u64 = 8;
    /// The flag that says that the last step was by a table.
    pub const BY_TABLE: u64 = 16;
    /// The flag that says that every step since the sample or a signal frame was by a table, so that [`SavedPlaces`]
    /// leads to the other registers.
    pub const ALL_KNOWN: u64 = 32;
    /// The flags of the innermost frame.
    pub const AT_SAMPLE: u64 = Self::SAMPLED | Self::INTERRUPTED | Self::ALL_KNOWN;

    #[inline(always)]
    pub fn is_interrupted(&self) -> bool {
        self.flags & Self::INTERRUPTED != 0
    }

    /// The address at which to look up this frame's rule. A return address points past its call,
    /// which may be the next function's first byte, so one is subtracted from it.
    #[inline(always)]
    pub fn lookup_address(&self) -> u64 {
        self.pc.wrapping_sub(!self.flags & Self::INTERRUPTED)
    }

    /// The address to record for this frame. A signal handler returns to the first byte of its
    /// trampoline, and not to the end of a call, so that address is recorded as it is.
    #[inline(always)]
    pub fn frame_address(&self, rule: &Rule) -> u64 {
        if rule.base == base::SIGNAL { self.pc } else { self.lookup_address() }
    }
}
