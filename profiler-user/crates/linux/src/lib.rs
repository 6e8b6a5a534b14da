//! Records a live Linux host. [`recorder::Recorder`] runs the pipeline with the kernel as its event
//! source and this machine as its host.
//!
//! Each module imports only those above it in this table:
//!
//! | module | job |
//! |---|---|
//! | [`procfs`] | Reads facts about processes |
//! | [`os`] | Manages our own capabilities, threads, signals and limits, and opens files safely |
//! | [`http`] | Makes HTTP clients that honour the proxy variables |
//! | [`containers`] | Finds the container that a cgroup belongs to |
//! | [`filter`] | Turns the target options into the tasks, cgroups and CPUs to sample |
//! | [`preflight`] | Checks that the kernel and our privileges allow a recording |
//! | [`capture`] | Loads the BPF program, opens the perf events and drains their buffers |
//! | `files` | Finds the file behind a mapping, and holds it open |
//! | [`worker`] | Runs sandboxed processes that parse untrusted files |
//! | [`symbols`], [`unwind`], [`jit`] | Get symbols, unwind tables and JIT symbols from workers |
//! | `host` | Implements the pipeline's `Host` with the four above |
//! | [`uprobes`] | Keeps uprobes in the target's processes, within their limit of cost |
//! | [`recorder`] | Drives the pipeline, and does what no event reports |
//! | [`perf_data`] | Drives the pipeline on a file that perf has recorded |

pub mod capture;
pub mod containers;
mod files;
pub mod filter;
mod host;
pub mod http;
pub mod jit;
pub mod os;
pub mod perf_data;
pub mod preflight;
pub mod procfs;
pub mod recorder;
pub mod symbols;
pub mod unwind;
pub mod uprobes;
pub mod worker;
