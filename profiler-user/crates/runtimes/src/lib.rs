//! What bpfprof knows about language runtimes. Everything about one runtime is in its own folder,
//! behind the [`Runtime`] trait, and the other crates reach it only through [`RuntimeId`].
//!
//! This crate opens no file and no socket. It reads those that its caller hands to it.

pub mod attach;
mod blocks;
mod dotnet;
pub mod environment;
mod erlang;
mod go;
pub mod inspect;
pub mod jit;
mod jvm;
mod layouts;
mod node;
mod perl;
mod php;
mod python;
mod ruby;
mod runtime;
mod script;
mod sources;

pub use runtime::{Evaluator, JitUnwinding, Runtime, RuntimeId, hints};
pub use script::{CompiledCode, ScriptFunction};
pub use sources::SourceCache;

/// The registry. If a process has two runtimes, the earlier one is taken for the owner of its JIT
/// code. Python and Perl come late because they are often embedded beside one of the others.
const RUNTIMES: &[&dyn Runtime] = &[
    &jvm::Jvm,
    &dotnet::DotNet,
    &node::Node,
    &erlang::Erlang,
    &php::Php,
    &ruby::Ruby,
    &python::Python,
    &perl::Perl,
    &go::Go,
];
