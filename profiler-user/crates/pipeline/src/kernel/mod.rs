//! The kernel stack of a sample. It is symbolized as soon as the sample's turn comes, because BPF
//! programs and modules come and go, and because its function names show where an interrupt began.

mod stack;
mod symbols;

pub(crate) use stack::{KernelStack, KernelStacks};
pub use symbols::{CORE_KERNEL, KernelModule};
