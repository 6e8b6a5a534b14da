//! Which entry points of the BPF program take each type of sample.

use anyhow::Result;
use aya::Ebpf;
use bpfprof_profile::SampleType;

use super::loading;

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

/// Returns each program that a sample type needs, with the tracepoint that it is attached to.
pub fn tracepoints(sample_type: SampleType, entry: EntryPoint) -> Vec<(String, &'static str)> {
    match sample_type {
        // The program of this type is attached to each CPU's perf event.
        SampleType::Cpu => Vec::new(),
        SampleType::OffCpu => {
            vec![("on_wakeup".into(), "sched_wakeup"), (entry.of("on_switch"), "sched_switch")]
        }
    }
}

pub fn attach(ebpf: &mut Ebpf, sample_type: SampleType, entry: EntryPoint) -> Result<()> {
    let mut programs = tracepoints(sample_type, entry).into_iter();
    programs.try_for_each(|(program, tracepoint)| loading::attach(ebpf, &program, tracepoint))
}
