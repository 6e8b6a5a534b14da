//! Compiles a binary's call frame information into the rules that the unwinder follows.

mod cfi;
mod clone;
mod compile;
mod frames;
mod go;
mod range_map;

use profiler_ebpf::unwind::{Isa, Rule, base};

pub use compile::Compiler;

const IS_ARM: bool = cfg!(target_arch = "aarch64");
/// The instruction set of the binaries that run here.
pub const NATIVE: Isa = if IS_ARM { Isa::Arm64 } else { Isa::X86_64 };
/// The rule at a function's first instruction.
const JUST_CALLED: Rule = Rule { cfa: if IS_ARM { 0 } else { 8 }, ..Rule::plain(base::SP) };
