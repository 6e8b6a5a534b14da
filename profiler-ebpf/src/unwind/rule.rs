use bytemuck::{Pod, Zeroable};

/// How to find the caller from one instruction on. The CFA is the caller's stack pointer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Rule {
    /// In a table, the offset within its page at which the rule begins.
    pub start: u16,
    /// One of [`base`].
    pub base: u8,
    /// What that says it is.
    pub operand: u8,
    pub cfa: i32,
    /// Where the frame pointer is saved, from the CFA; 0 if it is unchanged.
    pub fp: i32,
    /// The same for [`super::Registers::extra`]. x86-64's return address is just below the CFA.
    pub extra: i32,
}

impl Rule {
    /// For code that has no table, by one of [`crate::tables::generated`].
    pub const fn of_generated(kind: u64) -> Self {
        Self { operand: kind as u8, ..Self::plain(base::GUESS) }
    }

    /// On x86-64, a guess for a sampled instruction is wrong while the frame is being made or has
    /// been left. `code` is the byte before the instruction and its first three.
    #[inline(always)]
    pub fn with_frame_edges(self, code: [u8; 4]) -> Self {
        let just_called = Self { cfa: 8, ..Self::plain(base::SP) };
        match code {
            // Before `push %rbp; mov %rsp, %rbp`, between the two, and at `ret`.
            [_, 0x55, 0x48, 0x89 | 0x8b] | [_, 0xc3, ..] => just_called,
            [0x55, 0x48, 0x89, 0xe5] | [0x55, 0x48, 0x8b, 0xec] => {
                Self { cfa: 16, fp: -16, ..just_called }
            }
            // Erlang loops by tail calls: a jump or a count after `leave`, and a function's first jump.
            [0xc9, 0xe9 | 0xeb, ..] | [0xc9, 0x41, 0xff, 0xce] | [_, 0xeb, 0x06, 0x90]
                if self.operand != 0 =>
            {
                just_called
            }
            _ => self,
        }
    }

    pub const fn plain(base: u8) -> Self {
        Self { start: 0, base, operand: 0, cfa: 0, fp: 0, extra: 0 }
    }
}

/// What a [`Rule`] counts from.
pub mod base {
    /// No table covers the instruction, so hope that the frame pointer is one. With an
    /// `operand`, it may lead to another stack.
    pub const GUESS: u8 = 0;
    pub const SP: u8 = 1;
    pub const FP: u8 = 2;
    pub const RBX: u8 = 3;
    /// The CFA counts from register `operand`, which only the innermost frame has.
    pub const REGISTER: u8 = 4;
    /// As `SP`, with the return address in register `operand`: `vfork` keeps it there.
    pub const RETURN_IN_REGISTER: u8 = 5;
    /// A realigned frame: the CFA is stored at `cfa` from the frame pointer, which is saved at `fp`
    /// from itself.
    pub const STORED_BY_FP: u8 = 6;
    /// The CFA, less `operand`, is stored at `cfa` from the stack pointer.
    pub const STORED_BY_SP: u8 = 7;
    /// An x86-64 PLT entry, which has pushed a word from its byte `operand` on.
    pub const PLT: u8 = 8;
    /// The kernel's frame under a signal handler.
    pub const SIGNAL: u8 = 9;
    /// As `SP`. Go saves the frame pointer at a fixed place, but does not say from when on.
    pub const GO: u8 = 10;
    /// Go has switched stacks, and the frame pointer leads back to the other one.
    pub const GO_SWITCH: u8 = 11;
    /// The same without a frame of its own, so that its caller's address is lost.
    pub const GO_BARE_SWITCH: u8 = 12;
    pub const ROOT: u8 = 13;
    /// The table says something that these cannot.
    pub const UNKNOWN: u8 = 14;
    /// Just after the system call that makes a thread. Register `operand` has its result, which is
    /// 0 in the new thread, where this frame is the root. In the parent, the rule is as `SP`.
    pub const CLONE: u8 = 15;
}
