//! What inference needs to know of an instruction set.

use profiler_ebpf::unwind::Isa;

use super::state::State;

/// The registers that have a role in calls, by the numbers that a [`Decoder`] uses.
pub struct Abi {
    pub isa: Isa,
    pub sp: usize,
    pub fp: usize,
    /// The registers that a function preserves. The return address comes first, and on x86-64 has a number of its own.
    pub preserved: &'static [usize],
    /// The offset of the stack pointer from the CFA at a function's first instruction.
    pub entry_offset: i32,
}

/// Where an instruction passes control to. The addresses are linked ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Next,
    Call(Callee),
    Jump(u64),
    Branch(u64, Condition),
    IndirectJump,
    Return,
    Trap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Callee {
    Direct(u64),
    /// The function whose address is stored at this one.
    Slot(u64),
    Computed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Equal,
    NotEqual,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub length: usize,
    pub flow: Flow,
    /// Whether linkers and assemblers fill the space between functions with it.
    pub is_padding: bool,
    /// An address that the instruction puts into a register, which may be a function's.
    pub takes_address: Option<u64>,
    /// Whether it pops a word, as a subroutine does that keeps its return address elsewhere.
    pub pops: bool,
}

pub trait Decoder {
    const ABI: &'static Abi;

    /// Returns `None` if the bytes at this offset of the code are not an instruction.
    fn decode(&mut self, offset: usize) -> Option<Instruction>;

    /// Gives `state` the effects of the last instruction that was decoded, except those of a call.
    fn apply(&mut self, state: &mut State);
}
