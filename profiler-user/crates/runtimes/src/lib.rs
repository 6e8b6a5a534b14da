//! What bpfprof knows about language runtimes. Everything about one runtime is in its own folder,
//! behind the [`Runtime`] trait, and the other crates reach it only through [`RuntimeId`].
//!
//! This crate opens no file and no socket. It reads those that its caller hands to it.

pub mod attach;
mod dotnet;
pub mod environment;
mod erlang;
mod go;
pub mod inspect;
pub mod jit;
mod jvm;
mod node;
mod php;
mod python;
mod runtime;

pub use runtime::{JitUnwinding, Runtime, RuntimeId, hints};

/// The registry. If a process has two runtimes, the earlier one is taken for the owner of its JIT
/// code. Python comes late because it often embeds one of the others.
const RUNTIMES: &[&dyn Runtime] = &[
    &jvm::Jvm,
    &dotnet::DotNet,
    &node::Node,
    &erlang::Erlang,
    &php::Php,
    &python::Python,
    &go::Go,
];
