//! Compiles a binary's call frame information (CFI) into the rules that the unwinder follows, and infers the rules
//! of code that has none.
//!
//! The instruction set is taken from the file, so a file of either architecture compiles on either.
//! This folder does no I/O.

mod cfi;
mod clone;
mod compile;
mod fde;
mod fibers;
mod gaps;
pub mod generated;
mod go;
mod infer;
mod known_code;
mod range_map;

use object::{Architecture, Object};
use profiler_ebpf::unwind::{Isa, Rule, base};

pub(crate) use compile::MAX_ENTRY_CODE_BYTES;
pub use compile::{CompileError, Compiler};
pub use fde::FdeTable;
pub use infer::accuracy::Accuracy;
pub(crate) use infer::{Flow, flow_at};

/// The instruction set of the machine that this program runs on.
pub const HOST_ISA: Isa = if cfg!(target_arch = "aarch64") { Isa::Arm64 } else { Isa::X86_64 };

pub(crate) fn isa_of(elf: &object::File) -> Option<Isa> {
    match elf.architecture() {
        Architecture::X86_64 => Some(Isa::X86_64),
        Architecture::Aarch64 => Some(Isa::Arm64),
        _ => None,
    }
}

/// The rule at a function's first instruction. On x86-64 the call has pushed the return address, and
/// on arm64 that is still in the link register.
fn function_entry_rule(isa: Isa) -> Rule {
    Rule { cfa: if isa == Isa::Arm64 { 0 } else { 8 }, ..Rule::from_base(base::SP) }
}
