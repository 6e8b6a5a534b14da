//! One step up a user stack, as a pure function: it knows nothing of where memory comes from.

mod step;

pub use step::step;

/// The instruction set of the code being walked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    X86_64,
    /// A 32-bit program on an x86-64 kernel.
    X86,
    Arm64,
}

/// The registers that a walk needs, as they are in one frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
}

/// Stack memory of the thread being walked.
pub trait Memory {
    /// The eight bytes at `address`, which is a multiple of eight.
    fn word(&mut self, address: u64) -> Option<u64>;
}

/// Why a walk stopped.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WalkEnd {
    /// The task has no user stack: a kernel thread, or a process that is exiting or mid-exec.
    NoUserHalf = 0,
    /// The frame pointer was zero, which start code sets, and other code may by chance.
    ZeroFramePointer = 1,
    TooDeep = 2,
    /// The next frame could not be read, or cannot be a frame.
    Lost = 3,
}

impl WalkEnd {
    pub fn from_wire(byte: u8) -> Self {
        [Self::NoUserHalf, Self::ZeroFramePointer, Self::TooDeep]
            .into_iter()
            .find(|end| *end as u8 == byte)
            .unwrap_or(Self::Lost)
    }
}
