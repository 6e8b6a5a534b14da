//! The sink that adds samples up into the stacks, tasks and rows of a profile.

mod allocations;
mod labels;
mod on_cpu;
mod runtimes;
mod stacks;
mod waits;

use bpfprof_profile::interrupts::{Context, Interrupt};
use bpfprof_profile::rows::{MAX_ROWS, MergedDetail, RowKey, Rows};
use bpfprof_profile::text::until_nul;
use bpfprof_profile::{
    Blocked, Container, Id, Interner, Profile, SampleType, Stack, Task, Waker, merge,
};
use profiler_ebpf::abi::{CgroupIds, wait_flag};
use rustc_hash::FxHashMap;

use crate::{Sample, SampleSink, SampleStack, SampledTask, ServiceName, WalkOutcome};
pub use allocations::{AllocationAggregator, ProbePause};
use labels::LabelBudget;
use on_cpu::TimesOnCpu;
use stacks::StackTable;
use waits::WaitAggregator;

/// The memory that one row takes, both here and when the profile is written.
const ROW_BYTES: usize = 160;
/// Unused tasks are dropped once the number of tasks has doubled and then grown by this many.
const TASKS_BEFORE_COMPACTION: usize = 4096;

/// The cgroup of a task whose samples are wanted.
#[derive(Default)]
pub struct TaskCgroup {
    pub path: String,
    pub container: Option<Container>,
}

#[derive(Clone, Copy)]
pub struct AggregatorOptions {
    /// Stacks may use three quarters of this, the rows of each sample type a quarter, and labels a quarter.
    pub budget_bytes: usize,
    /// Whether the samples of a thread stand for all of its time on the CPU, and for nothing else.
    pub samples_all_time: bool,
    /// The mean number of bytes between two sampled allocations.
    pub allocation_interval: u64,
}

pub struct Aggregator {
    /// When the interval began, on the clock of the samples.
    pub start: u64,
    /// How many CPU samples have been added.
    pub cpu_samples: u64,
    stacks: StackTable,
    tasks: Interner<SampledTask>,
    labels: LabelBudget,
    tasks_after_compaction: usize,
    cpu_rows: Rows,
    pub allocations: AllocationAggregator,
    waits: WaitAggregator,
    times_on_cpu: Option<TimesOnCpu>,
}

impl AggregatorOptions {
    pub fn with_budget(budget_bytes: usize) -> Self {
        Self { budget_bytes, samples_all_time: false, allocation_interval: 0 }
    }
}

impl Aggregator {
    pub fn new(
        start: u64,
        AggregatorOptions { budget_bytes, samples_all_time, allocation_interval }: AggregatorOptions,
    ) -> Self {
        let max_rows = MAX_ROWS.min(budget_bytes / 4 / ROW_BYTES);
        Self {
            start,
            cpu_samples: 0,
            stacks: StackTable::new(budget_bytes / 4 * 3),
            tasks: Interner::default(),
            labels: LabelBudget::new(budget_bytes / 4),
            tasks_after_compaction: 0,
            cpu_rows: Rows::of(SampleType::Cpu, max_rows),
            allocations: AllocationAggregator::new(allocation_interval, max_rows),
            waits: WaitAggregator::new(max_rows),
            times_on_cpu: samples_all_time.then(TimesOnCpu::default),
        }
    }

    /// Keeps the rows within their budget, by giving up detail. Every sample from before
    /// `complete_until` has been added, and `exists` tells whether a task id is in use.
    pub fn compact(&mut self, complete_until: u64, exists: impl Fn(u32) -> bool) {
        // A thread that has exited may be folded into its process, and a process into its name.
        let mut folded_tasks = FxHashMap::default();
        let mut fold = |id: Id<Task>| {
            *folded_tasks.entry(id).or_insert_with(|| {
                let mut task = self.tasks[Id::at(id.index())].clone();
                if task.tid != 0 && !exists(task.tid) {
                    (task.tid, task.thread_name) = (0, task.process_name);
                    task.pid = if exists(task.pid) { task.pid } else { 0 };
                }
                Id::at(self.tasks.intern(task).index())
            })
        };
        self.cpu_rows.enforce_limit(&mut fold);
        self.allocations.enforce_limit(&mut fold);
        self.waits.compact(complete_until, self.start, fold);
        if self.tasks.len() > 2 * self.tasks_after_compaction + TASKS_BEFORE_COMPACTION {
            self.drop_unused_tasks();
        }
    }

    fn drop_unused_tasks(&mut self) {
        let old = std::mem::take(&mut self.tasks);
        let mut new_ids = vec![None; old.len()];
        let mut renumber = |id: Id<Task>| {
            let keep = || Id::at(self.tasks.intern(old[Id::at(id.index())].clone()).index());
            *new_ids[id.index()].get_or_insert_with(keep)
        };
        self.cpu_rows.renumber_tasks(&mut renumber);
        self.allocations.renumber_tasks(&mut renumber);
        self.waits.renumber_tasks(&mut renumber);
        self.tasks_after_compaction = self.tasks.len();
    }

    /// Gives the stacks, tasks and rows to a profile that has its locations and its duration.
    /// `cgroup_of` returns `None` for a cgroup that has turned out to be outside the target.
    pub fn finish(
        mut self,
        profile: &mut Profile,
        cgroup_of: impl Fn(&CgroupIds) -> Option<TaskCgroup>,
    ) {
        let (mut is_wanted, mut runtime_of_task) = (Vec::new(), Vec::new());
        let describe = |task: SampledTask| {
            let cgroup = cgroup_of(&task.cgroups);
            is_wanted.push(cgroup.is_some());
            runtime_of_task.push(task.runtime);
            let TaskCgroup { path, container } = cgroup.unwrap_or_default();
            let facts = task.service_name.as_ref().and_then(ServiceName::get);
            let of_unit = facts
                .map(|facts| &facts.systemd_cgroup)
                .filter(|own| container.is_none() && own.starts_with(&path));
            Task {
                pid: task.pid,
                tid: task.tid,
                process: until_nul(&task.process_name),
                thread: until_nul(&task.thread_name),
                executable: task.executable.as_deref().unwrap_or_default().into(),
                cgroup: of_unit.cloned().unwrap_or(path),
                container,
                service_name: facts.map(|facts| facts.own_name.clone()).unwrap_or_default(),
                labels: task.labels,
            }
        };
        profile.tasks = self.tasks.into_list().into_iter().map(describe).collect();

        let (mut merged, duration) =
            (vec![self.cpu_rows.merged()], profile.recording.duration_nanoseconds);
        profile.rows = self.cpu_rows.finish(duration);
        merged.push(self.waits.finish(self.start, profile, |id| self.stacks.get(id)));
        let has_all_threads = !merged[0].threads;
        let unknown_stack = || {
            has_all_threads.then(|| self.stacks.intern(Stack::default(), WalkOutcome::NOT_WALKED))
        };
        self.times_on_cpu.unwrap_or_default().scale(profile, unknown_stack);
        merged.push(self.allocations.finish(duration, &mut profile.rows));
        profile.recording.merged = MergedDetail::names(&merged);
        profile
            .recording
            .merged
            .extend(self.stacks.has_cut_any.then(|| "the outer frames of new stacks".into()));
        profile.recording.merged.extend(self.labels.has_dropped_any.then(|| "new labels".into()));

        // Samples are kept for as long as it is not known whether their cgroup is in the target.
        let all_rows = profile.rows.len();
        profile.rows.retain(|row| is_wanted[row.task.index()]);
        self.stacks.finish(profile);
        allocations::remove_allocator_frames(profile);
        runtimes::count_samples(profile, &runtime_of_task);
        if profile.rows.len() < all_rows {
            // This also drops the names of the files and functions that only the removed rows used.
            *profile = merge::keep(profile, |_| true);
        }
    }
}

impl SampleSink for Aggregator {
    fn add(&mut self, mut sample: Sample) -> Option<Id<Stack>> {
        if !sample.task.labels.is_empty() && !self.tasks.contains(&sample.task) {
            self.labels.trim(&mut sample.task.labels);
            if !self.tasks.contains(&sample.task) {
                self.labels.spend(&sample.task.labels);
            }
        }
        let (pid, tid, wait) = (sample.task.pid, sample.task.tid, sample.wait.as_deref());
        let stack = match sample.stack {
            SampleStack::Frames(stack, outcome) => {
                let blocked = wait.filter(|wait| !wait.is_waker()).map(|_| Blocked::Sleeping);
                self.stacks.intern(Stack { blocked, ..stack }, outcome)
            }
            SampleStack::Known(stack) => stack,
        };
        let task = || Id::at(self.tasks.intern(sample.task).index());
        match wait {
            Some(wait) if wait.is_waker() => {
                let task = self.stacks.get(stack).interrupt.is_none().then(task);
                self.waits.add_waker(wait, Waker { stack, task }, tid)
            }
            Some(wait) => {
                if wait.record.has(wait_flag::WOKEN_IN_PROBE) {
                    let interrupt = Some(Interrupt { context: Context::Hardirq, frames: 0 });
                    let stack = self
                        .stacks
                        .intern(Stack { interrupt, ..Stack::default() }, WalkOutcome::default());
                    self.waits.add_waker(wait, Waker { stack, task: None }, 0);
                }
                self.waits.add(wait, (task(), pid), |state| self.stacks.in_state(stack, state))
            }
            None => {
                let key = RowKey { stack, task: task(), cpu: Some(sample.cpu) };
                match sample.sample_type {
                    SampleType::Cpu => {
                        self.cpu_rows.add(key, sample.time.saturating_sub(self.start), sample.value)
                    }
                    _ => self.allocations.add(key, (sample.time, tid, sample.value), self.start),
                }
            }
        }
        self.cpu_samples += u64::from(sample.sample_type == SampleType::Cpu);
        Some(stack)
    }

    fn add_time_on_cpu(&mut self, tid: u32, nanoseconds: u64) {
        self.times_on_cpu.iter_mut().for_each(|times| times.add(tid, nanoseconds));
    }
}
