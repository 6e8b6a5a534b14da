//! Which entry points of the BPF program take each type of sample.

use anyhow::Result;
use aya::Ebpf;
use bpfprof_profile::SampleType;

use super::loading;

/// Returns each program that a sample type needs, with the tracepoint that it is attached to.
/// `logs` selects the programs that explain themselves through aya-log.
fn tracepoints(sample_type: SampleType, logs: bool) -> Vec<(&'static str, &'static str)> {
    match sample_type {
        // The program of this type is attached to each CPU's perf event.
        SampleType::Cpu => Vec::new(),
        SampleType::OffCpu => vec![
            ("on_wakeup", "sched_wakeup"),
            (if logs { "on_switch_and_log" } else { "on_switch" }, "sched_switch"),
        ],
    }
}

pub fn attach(ebpf: &mut Ebpf, sample_type: SampleType, logs: bool) -> Result<()> {
    let mut programs = tracepoints(sample_type, logs).into_iter();
    programs.try_for_each(|(program, tracepoint)| loading::attach(ebpf, program, tracepoint))
}
