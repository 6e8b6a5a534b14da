//! Loads and attaches the object's programs, and takes its maps.

use anyhow::{Context, Result};
use aya::maps::Map;
use aya::programs::{ProgramError, RawTracePoint};
use aya::{Ebpf, EbpfLoader};

use crate::os::{limits, seccomp, threads};
use crate::preflight::{self, PreflightError};

pub fn take_map(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    ebpf.take_map(name).with_context(|| format!("no map {name}"))
}

pub fn load<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut RawTracePoint> {
    let program: &mut RawTracePoint =
        ebpf.program_mut(name).context("no such program")?.try_into()?;
    if program.fd().is_err() {
        program.load().map_err(refused)?;
    }
    Ok(program)
}

pub fn attach(ebpf: &mut Ebpf, name: &str, tracepoint: &str) -> Result<()> {
    load(ebpf, name)?
        .attach(tracepoint)
        .with_context(|| format!("cannot attach to the {tracepoint} tracepoint"))?;
    Ok(())
}

/// Has the program find where a task's user registers are, on a kernel that has no helper for that.
pub fn find_user_registers(ebpf: &mut Ebpf) -> Result<()> {
    let program = load(ebpf, "find_registers")?;
    program.attach("sys_enter").context("cannot attach to the sys_enter tracepoint")?;
    // Any system call runs the program.
    rustix::thread::sched_yield();
    Ok(program.unload()?)
}

/// Explains a program that the kernel refused. The verifier's log is thousands of lines, so only
/// `-v` shows it.
pub fn refused(error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else { return error.into() };
    refused_with_log(&io_error, &verifier_log.to_string())
}

pub fn refused_with_log(io_error: &std::io::Error, verifier_log: &str) -> anyhow::Error {
    verifier_log.lines().for_each(|line| log::debug!("{line}"));
    // A program that lacks a descriptor for itself may be refused with any error.
    if let Err(limit) = limits::check_free_descriptors(2) {
        return limit.into();
    }
    let cause =
        format!("Linux {} refused the BPF program: {io_error}", preflight::kernel_release());
    PreflightError::new(cause, "`sudo bpfprof -v -d 1` shows the verifier's log").into()
}

/// A new loader parses all of the kernel's BTF, for relocations that we have none of. That takes
/// more memory than the rest of a recording, so the loader is made on a thread that can open no file.
pub fn loader() -> EbpfLoader<'static> {
    let thread = threads::spawn("loader", || seccomp::forbid_opening().map(|()| EbpfLoader::new()));
    // If that fails, an ordinary loader does the same job with more memory.
    thread.ok().and_then(|thread| thread.join().ok()?.ok()).unwrap_or_default()
}
