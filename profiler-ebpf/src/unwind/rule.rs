//! The compact unwind rule into which userspace compiles DWARF CFI and Go's tables.

use bytemuck::{Pod, Zeroable};

use super::{Isa, Registers, saved};
use crate::abi::{MAX_RANGES, SampleHeader};

/// How to find the caller's registers, for a range of instructions. The CFA (canonical frame
/// address) is the caller's stack pointer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Rule {
    /// The bits of [`detail`], and where the registers of [`super::SavedPlaces`] are saved.
    pub details: u16,
    /// One of the constants in [`base`].
    pub base: u8,
    /// A parameter whose meaning depends on `base`.
    pub operand: u8,
    /// The offset of the CFA from the base.
    pub cfa: i32,
    /// The offset from the CFA at which the frame pointer is saved, or 0 if it is unchanged.
    pub fp: i32,
    /// The offset from the CFA at which [`super::Registers::extra`] is saved, or 0 if it is
    /// unchanged. The return address needs no offset on x86-64, where it is just below the CFA.
    pub extra: i32,
}

/// A rule in the table of a page, which applies up to the next row.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct RuleRow {
    /// The offset within the page of the first instruction that the rule applies to.
    pub start: u32,
    pub rule: Rule,
}

impl RuleRow {
    /// The only row of a page that has one rule throughout.
    pub const fn whole_page(rule: Rule) -> Self {
        Self { start: 0, rule }
    }
}

/// Code that no table covers. The values follow the indexes of a runtime's ranges.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CodeWithoutRule {
    InFile = MAX_RANGES as isize,
    Generated,
    /// The BPF program lacks the mapping or the table, so this may be any code.
    Unknown,
}

impl Rule {
    /// A rule with no operand and no offsets.
    pub const fn from_base(base: u8) -> Self {
        Self { details: 0, base, operand: 0, cfa: 0, fp: 0, extra: 0 }
    }

    /// The rule for code that a JIT compiler made. `kind` is one of [`crate::abi::jit_code`].
    pub const fn for_jit_code(kind: u64) -> Self {
        Self { operand: kind as u8, cfa: 1, ..Self::from_base(base::FP_FALLBACK) }
    }

    /// The rule for generated memory that has no code yet. It fails, so the walk is deferred, and userspace looks again.
    pub const NO_CODE_YET: Self = Self {
        details: detail::INFERRED | detail::GENERATED,
        ..Self::from_base(base::UNSUPPORTED)
    };

    /// Notes that the register at `index` in `pt_regs` has been saved, at an offset from the CFA or else somewhere unknown.
    pub fn with_saved(self, isa: Isa, index: u8, offset: Option<i64>) -> Self {
        let Some(lane) = saved::lane(isa, index) else { return self };
        let slot = match offset {
            Some(offset @ -56..=-16) if offset % 8 == 0 && isa != Isa::Arm64 => {
                (-offset / 8) as u16
            }
            _ => saved::LOST,
        };
        Self { details: self.details | slot << (saved::LANE_BITS * lane), ..self }
    }

    /// Whether a step from `frame` by this rule may be wrong, so that its return address must be checked.
    #[inline(always)]
    pub fn needs_check(&self, frame: &Registers) -> bool {
        let needs_register = matches!(self.base, base::REGISTER | base::STORED_BY_INDEX);
        self.details & detail::INFERRED != 0 || needs_register && !frame.is_interrupted()
    }

    /// An inferred rule counts as none, because a runtime knows its own code better.
    #[inline(always)]
    pub fn code_without_rule(&self) -> Option<CodeWithoutRule> {
        match (self.base, self.cfa) {
            _ if self.details & detail::GENERATED != 0 => Some(CodeWithoutRule::Generated),
            _ if self.details & detail::INFERRED != 0 => Some(CodeWithoutRule::InFile),
            (base::FP_FALLBACK, 0) => Some(CodeWithoutRule::InFile),
            // A JIT compiler may have mapped the address a moment ago.
            (base::FP_FALLBACK | base::UNMAPPED, _) => Some(CodeWithoutRule::Generated),
            _ => None,
        }
    }

    /// Whether this rule, for the next frame of a sample, needs [`Self::adjusted_for_prologue`].
    #[inline(always)]
    pub fn may_be_in_prologue(&self, isa: Isa, header: &SampleHeader) -> bool {
        isa == Isa::X86_64 && header.user_frames == 0 && self.base == base::FP_FALLBACK
    }

    /// Corrects the frame-pointer fallback for an x86-64 sample that landed in a prologue or an
    /// epilogue, where the frame pointer is the caller's. `code` is the byte before the sampled
    /// instruction, and then the instruction's first three bytes.
    #[inline(always)]
    pub fn adjusted_for_prologue(self, code: [u8; 4]) -> Self {
        let just_called = Self { cfa: 8, ..Self::from_base(base::SP) };
        match code {
            // The sample is at the push of `push %rbp; mov %rsp, %rbp`, or at a `ret`.
            [_, 0x55, 0x48, 0x89 | 0x8b] | [_, 0xc3, ..] => just_called,
            // The sample is between that push and that move.
            [0x55, 0x48, 0x89, 0xe5] | [0x55, 0x48, 0x8b, 0xec] => {
                Self { cfa: 16, fp: -16, ..just_called }
            }
            // Erlang loops by tail calls, so it is often sampled without a frame: at the jump or the
            // reduction count that follows `leave`, or at the jump that starts a function.
            [0xc9, 0xe9 | 0xeb, ..] | [0xc9, 0x41 | 0x49, 0xff, 0xce] | [_, 0xeb, 0x06, 0x90]
                if self.operand != 0 =>
            {
                just_called
            }
            _ => self,
        }
    }
}

/// The flags in [`Rule::details`].
pub mod detail {
    /// The rule was inferred from machine code.
    pub const INFERRED: u16 = 1 << 15;
    /// That code was generated, and may have been replaced since.
    pub const GENERATED: u16 = 1 << 14;
    /// The offset `fp` counts from a word below the stack pointer, because the function has realigned its stack.
    pub const FP_BY_SP: u16 = 1 << 13;
    /// So does the offset `extra`.
    pub const EXTRA_BY_SP: u16 = 1 << 12;
    /// These bits say where the registers of [`crate::unwind::SavedPlaces`] are saved.
    pub const SAVED_PLACES: u16 = EXTRA_BY_SP - 1;
}

/// The kinds of [`Rule`]. Most of them name the register from which the CFA is computed.
pub mod base {
    /// No table covers the instruction, so the walk assumes that the code keeps a frame pointer. A
    /// nonzero `operand` allows that pointer to lead to another stack, and a nonzero `cfa` marks generated code.
    pub const FP_FALLBACK: u8 = 0;
    pub const SP: u8 = 1;
    pub const FP: u8 = 2;
    pub const RBX: u8 = 3;
    /// The CFA is an offset from register `operand`.
    pub const REGISTER: u8 = 4;
    /// Like `SP`, but the return address is in register `operand`, where `vfork` keeps it.
    pub const RETURN_IN_REGISTER: u8 = 5;
    /// The function has realigned its stack. The CFA is stored at offset `cfa` from the frame
    /// pointer, less `operand`, and the caller's frame pointer at offset `fp` from it.
    pub const STORED_BY_FP: u8 = 6;
    /// The CFA, minus `operand`, is stored at offset `cfa` from the stack pointer.
    pub const STORED_BY_SP: u8 = 7;
    /// The code is a 16-byte x86-64 PLT entry, which has pushed a word from its byte `operand` on.
    pub const PLT: u8 = 8;
    /// The frame is the one that the kernel pushes before it runs a signal handler.
    pub const SIGNAL: u8 = 9;
    /// Like `SP`, for Go. Go saves the frame pointer at a fixed place, but its tables do not say
    /// from which instruction on.
    pub const GO: u8 = 10;
    /// Go has switched stacks, and the frame pointer leads back to the previous one.
    pub const GO_SWITCH: u8 = 11;
    /// Go has switched stacks in a function that has no frame, so its return address is lost.
    pub const GO_BARE_SWITCH: u8 = 12;
    /// The frame is the outermost.
    pub const ROOT: u8 = 13;
    /// The unwind table has a rule that no other kind here can express.
    pub const UNSUPPORTED: u8 = 14;
    /// The instruction follows the system call that creates a thread, whose result is in register
    /// `operand`. In the new thread the result is 0 and the frame is the outermost. In the parent
    /// the rule is like `SP`.
    pub const CLONE: u8 = 15;
    /// The address is in no executable mapping. No table holds this rule: a lookup gives it.
    pub const UNMAPPED: u8 = 16;
    /// Like `STORED_BY_SP`, from the frame pointer.
    pub const STORED_IN_FRAME: u8 = 17;
    /// The CFA, minus 8, is stored at offset `cfa` from the stack pointer, plus as many words as register `operand` says.
    pub const STORED_BY_INDEX: u8 = 18;
    /// The byte comes before a function, and is not the end of a call. A return address just after it was put on a new
    /// stack by the code that made a fiber, so the stack is complete.
    pub const BEFORE_FUNCTION: u8 = 19;
}
