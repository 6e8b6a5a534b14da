//! The options of `record` that collect further sample types.

use anyhow::{Result, ensure};
use bpfprof_linux::capture::SamplingEvent;
use bpfprof_linux::filter::Target;
use bpfprof_linux::uprobes::AllocationOptions;
use bpfprof_profile::{SampleType, SampleTypes, Value};

use super::{UsageError, size};

const DEFAULT_LIMIT: f64 = 0.1;

#[derive(clap::Args)]
pub struct SampleTypeOptions {
    /// Also record time spent asleep or waiting for a CPU; --value shows it
    #[arg(long)]
    off_cpu: bool,
    /// Like --off-cpu, and also record the thread and the stack that ended each wait
    #[arg(long)]
    pub wakers: bool,
    /// Also sample the target's heap allocations, one in every SIZE bytes on average [default: 512K]
    #[arg(long, value_name = "SIZE", num_args = 0..=1, require_equals = true, default_missing_value = "512K", value_parser = interval)]
    alloc: Option<u64>,
    /// The percentage of the target's CPU time that the probes of --alloc may take, or none [default: 10]
    #[arg(long, value_name = "PCT", requires = "alloc", value_parser = limit)]
    alloc_limit: Option<f64>,
}

fn interval(text: &str) -> Result<u64, &'static str> {
    size::bytes(text)
        .ok()
        .filter(|bytes| *bytes <= 1 << 30)
        .ok_or("write a size of at most 1G, such as 64K")
}

fn limit(text: &str) -> Result<f64, &'static str> {
    let share = super::gate::fraction(text).ok().filter(|share| (0.001..=1.0).contains(share));
    let share = if text == "none" { Some(f64::INFINITY) } else { share };
    share.ok_or("write a percentage from 0.1 to 100, or none")
}

impl SampleTypeOptions {
    pub fn sample_types(&self) -> SampleTypes {
        let heap = SampleType::HEAP.into_iter().filter(|_| self.alloc.is_some());
        heap.chain((self.off_cpu || self.wakers).then_some(SampleType::OffCpu)).collect()
    }

    /// What is shown without `--value`, if that is not time on the CPU.
    pub fn default_value(&self) -> Option<Value> {
        self.wakers.then_some(Value::OFF_CPU).or(self.alloc.map(|_| Value::ALLOCATED))
    }

    pub fn allocations(
        &self,
        target: &Target,
        event: Option<&SamplingEvent>,
    ) -> Result<Option<AllocationOptions>> {
        let Some(interval) = self.alloc else { return Ok(None) };
        ensure!(
            target.selects_tasks(),
            UsageError("--alloc slows the processes that it probes, so it needs a target\n  add --pid, --name, --container, --cgroup, or -- COMMAND without --all".into())
        );
        ensure!(
            !matches!(event, Some(SamplingEvent::Uprobe(_))),
            UsageError(
                "--alloc cannot be combined with a uprobe as the event\n  record each by itself"
                    .into()
            )
        );
        let limit =
            Some(self.alloc_limit.unwrap_or(DEFAULT_LIMIT)).filter(|share| share.is_finite());
        Ok(Some(AllocationOptions { interval, limit }))
    }
}
