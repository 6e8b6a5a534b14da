//! Which functions of the BPF object take each type of sample, and what they are attached to.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use bpfprof_profile::SampleType;

use super::CaptureOptions;
use super::event::tracepoint;
use super::linker::Linker;
use super::perf::PerfEvent;
use super::syscall::{self, ProgramKind};

/// This tracepoint follows a context switch in the new thread, from Linux 6.16 on.
const SCHEDULE_EXIT: &str = "sched_exit_tp";
/// This one is in the interrupt that a CPU sends itself.
pub const SELF_INTERRUPT: &str =
    if cfg!(target_arch = "aarch64") { "ipi_entry" } else { "irq_work_entry" };
/// Tests set this to have a new kernel do without [`SCHEDULE_EXIT`].
const TEST_VARIABLE: &str = "BPFPROF_TEST_SELF_INTERRUPT";

/// Which of its entry points each probe uses.
#[derive(Clone, Copy)]
pub enum EntryPoint {
    Plain,
    /// It explains itself through aya-log.
    Logging,
    /// It has the steps of every runtime, and makes no tail call.
    WithRuntimes,
}

impl EntryPoint {
    pub fn of(self, probe: &str) -> String {
        format!("{probe}{}", ["", "_and_log", "_with_runtimes"][self as usize])
    }
}

/// Returns each function that a sample type needs, with its tracepoints. It is attached to the first that the kernel has.
fn tracepoints(
    sample_type: SampleType,
    options: &CaptureOptions,
    entry: EntryPoint,
) -> Vec<(String, &'static [&'static str])> {
    match sample_type {
        SampleType::OffCpu => vec![
            (
                entry.of("sample_resumed"),
                &[SCHEDULE_EXIT, SELF_INTERRUPT]
                    [usize::from(std::env::var_os(TEST_VARIABLE).is_some())..],
            ),
            (
                if options.wakers { entry.of("sample_waker") } else { "on_waking".into() },
                &["sched_waking"],
            ),
            ("on_switch".into(), &["sched_switch"]),
        ],
        // The other types come from perf events and from uprobes.
        _ => Vec::new(),
    }
}

/// A program that runs at a tracepoint until this is dropped.
pub struct AttachedProbe {
    pub tracepoint: &'static str,
    _link: OwnedFd,
}

pub fn attach(
    linker: &Linker,
    options: &CaptureOptions,
    entry: EntryPoint,
) -> Result<Vec<AttachedProbe>> {
    let probes = Vec::from_iter(
        options
            .sample_types
            .iter()
            .flat_map(|sample_type| tracepoints(sample_type, options, entry)),
    );
    let programs = linker.load(&Vec::from_iter(
        probes.iter().map(|(name, _)| (name.as_str(), ProgramKind::Tracepoint)),
    ))?;
    let attach = |((_, tracepoints), program): (&(_, &[&'static str]), OwnedFd)| {
        let attach_to = |tracepoint| {
            syscall::attach(program.as_fd(), tracepoint)
                .map(|_link| AttachedProbe { tracepoint, _link })
        };
        let attached = tracepoints[1..]
            .iter()
            .fold(attach_to(tracepoints[0]), |first, next| first.or_else(|_| attach_to(next)));
        attached.with_context(|| {
            format!("cannot attach to the {} tracepoint", tracepoints.join(" or "))
        })
    };
    probes.iter().zip(programs).map(attach).collect()
}

/// The tracepoint that `-e` names, which is sampled until this is dropped.
pub struct SampledTracepoint {
    program: OwnedFd,
    _event: PerfEvent,
}

impl SampledTracepoint {
    pub fn attach(linker: &Linker, name: &str, entry: EntryPoint) -> Result<Self> {
        let id = tracepoint::find(name)?;
        // At the start and the end of a system call, the kernel's stack has only the tracepoint's own frames.
        let is_at_boundary = name.starts_with("syscalls:") || name.starts_with("raw_syscalls:");
        let function = if is_at_boundary { "sample_user_event" } else { "sample_kernel_event" };
        let program = linker.load(&[(&entry.of(function), ProgramKind::TraceEvent)])?.remove(0);
        let event = tracepoint::open(id, rustix::thread::sched_getcpu() as u32);
        let event = event.and_then(|event| event.run_on_each_sample(program.as_fd()).map(|()| event)).map_err(|error| {
            anyhow!("cannot attach to {name}: {error}\n  choose a tracepoint of the kernel's own, and not one of ftrace or of `perf probe`")
        })?;
        Ok(Self { program, _event: event })
    }

    /// Returns how many hits, of any task, the kernel kept from the program.
    pub fn missed_hits(&self) -> u64 {
        syscall::missed_runs(self.program.as_fd())
    }
}
