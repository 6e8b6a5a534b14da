//! The sink that adds samples up into the stacks, tasks and rows of a profile.

mod off_cpu;
mod runtimes;
mod stacks;

use bpfprof_profile::rows::{MAX_ROWS, RowKey, Rows};
use bpfprof_profile::text::until_nul;
use bpfprof_profile::{Blocked, Container, Id, Interner, Profile, SampleType, Stack, Task, merge};
use profiler_ebpf::abi::{CgroupIds, OffCpuRecord};
use rustc_hash::FxHashMap;

use crate::{Sample, SampleSink, SampleStack, SampledTask, WalkOutcome};
use off_cpu::OffCpuJoiner;
use stacks::StackTable;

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

pub struct Aggregator {
    /// When the interval began, on the clock of the samples.
    pub start: u64,
    /// How many CPU samples have been added.
    pub cpu_samples: u64,
    stacks: StackTable,
    tasks: Interner<SampledTask>,
    tasks_after_compaction: usize,
    /// The rows of each sample type, in the order of [`SampleType::ALL`].
    rows: [Rows; SampleType::ALL.len()],
    off_cpu: OffCpuJoiner,
}

impl Aggregator {
    /// Stacks may use three quarters of `budget_bytes`, and the rows of each sample type a quarter.
    pub fn new(start: u64, budget_bytes: usize) -> Self {
        let max_rows = MAX_ROWS.min(budget_bytes / 4 / ROW_BYTES);
        Self {
            start,
            cpu_samples: 0,
            stacks: StackTable::new(budget_bytes / 4 * 3),
            tasks: Interner::default(),
            tasks_after_compaction: 0,
            rows: SampleType::ALL.map(|sample_type| Rows::of(sample_type, max_rows)),
            off_cpu: OffCpuJoiner::new(max_rows),
        }
    }

    /// Whether so many threads have exited that [`Self::compact`] should be called before its time.
    pub fn has_many_exited_threads(&self) -> bool {
        self.off_cpu.has_many_exited()
    }

    /// Finds the threads whose exit records were lost. `exists` tells whether a thread id is in use.
    pub fn find_exited_threads(&mut self, now: u64, exists: impl Fn(u32) -> bool) {
        self.off_cpu.find_exited(now, exists);
    }

    /// Keeps the rows within their budget, by giving up detail. Every sample from before
    /// `complete_until` has been added, and `exists` tells whether a task id is in use.
    pub fn compact(&mut self, complete_until: u64, exists: impl Fn(u32) -> bool) {
        let off_cpu_rows = &mut self.rows[SampleType::OffCpu as usize];
        self.off_cpu.settle_exited(complete_until, self.start, off_cpu_rows);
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
        self.rows.iter_mut().for_each(|rows| rows.enforce_limit(&mut fold));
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
        self.rows.iter_mut().for_each(|rows| rows.renumber_tasks(&mut renumber));
        self.off_cpu.renumber_tasks(&mut renumber);
        self.tasks_after_compaction = self.tasks.len();
    }

    /// Gives the stacks, tasks and rows to a profile that has its locations and its duration.
    /// `cgroup_of` returns `None` for a cgroup that has turned out to be outside the target.
    pub fn finish(
        self,
        profile: &mut Profile,
        cgroup_of: impl Fn(&CgroupIds) -> Option<TaskCgroup>,
    ) {
        let (mut is_wanted, mut runtime_of_task) = (Vec::new(), Vec::new());
        let describe = |task: SampledTask| {
            let cgroup = cgroup_of(&task.cgroups);
            is_wanted.push(cgroup.is_some());
            runtime_of_task.push(task.runtime);
            let TaskCgroup { path, container } = cgroup.unwrap_or_default();
            Task {
                pid: task.pid,
                tid: task.tid,
                process: until_nul(&task.process_name),
                thread: until_nul(&task.thread_name),
                executable: task.executable.as_deref().unwrap_or_default().into(),
                cgroup: path,
                container,
            }
        };
        profile.tasks = self.tasks.into_list().into_iter().map(describe).collect();

        let recording = &mut profile.recording;
        recording.merged =
            Rows::merged(&Vec::from_iter(self.rows.iter().chain([&self.off_cpu.estimates])));
        recording
            .merged
            .extend(self.stacks.has_cut_any.then(|| "the outer frames of new stacks".into()));
        let duration = recording.duration_nanoseconds;
        let mut tables = self.rows.into_iter().map(|rows| rows.finish(duration));
        profile.rows = tables.next().unwrap_or_default();
        profile.rows.extend(self.off_cpu.finish(duration).into_iter().chain(tables.flatten()));

        // Samples are kept for as long as it is not known whether their cgroup is in the target.
        let all_rows = profile.rows.len();
        profile.rows.retain(|row| is_wanted[row.task.index()]);
        self.stacks.finish(profile);
        runtimes::count_samples(profile, &runtime_of_task);
        if profile.rows.len() < all_rows {
            // This also drops the names of the files and functions that only the removed rows used.
            *profile = merge::keep(profile, |_| true);
        }
    }

    /// An off-CPU sample has only the stack. Its value comes in an [`OffCpuRecord`].
    fn add_off_cpu_stack(
        &mut self,
        (tid, time): (u32, u64),
        key: impl Fn(Id<Stack>) -> RowKey,
        stack: Stack,
        outcome: WalkOutcome,
    ) {
        let [walked, unwalked] = [(stack, outcome), (Stack::default(), WalkOutcome::NOT_WALKED)]
            .map(|(stack, outcome)| {
                Blocked::ALL.map(|state| {
                    key(self
                        .stacks
                        .intern(Stack { blocked: Some(state), ..stack.clone() }, outcome))
                })
            });
        self.off_cpu.add_stack(tid, time, walked, unwalked, self.start);
    }
}

impl SampleSink for Aggregator {
    fn add(&mut self, sample: Sample) -> Option<Id<Stack>> {
        let (tid, task) = (sample.task.tid, Id::at(self.tasks.intern(sample.task).index()));
        let key = |stack| RowKey { stack, task, cpu: Some(sample.cpu) };
        let stack = match sample.stack {
            SampleStack::Frames(stack, outcome)
                if sample.sample_type.descriptor().at_context_switch =>
            {
                self.add_off_cpu_stack((tid, sample.time), key, stack, outcome);
                return None;
            }
            SampleStack::Frames(stack, outcome) => self.stacks.intern(stack, outcome),
            SampleStack::Known(stack) => stack,
        };
        let rows = &mut self.rows[sample.sample_type as usize];
        rows.add(key(stack), sample.time.saturating_sub(self.start), sample.value);
        self.cpu_samples += u64::from(sample.sample_type == SampleType::Cpu);
        Some(stack)
    }

    fn add_off_cpu_times(&mut self, times: &OffCpuRecord, now: u64) {
        self.off_cpu.add_times(times, self.start, now);
    }
}
