//! Turns each sample into a stack, a task and a row.

use std::sync::Arc;

use bpfprof_profile::rows::{Key, MAX_ROWS, Rows};
use bpfprof_profile::text::until_nul;
use bpfprof_profile::{Blocked, Id, Interner, Profile, Row, Stack, Task, merge};
use profiler_ebpf::config::CgroupIds;
use profiler_ebpf::wire::{MAX_KERNEL_FRAMES, flag};
use rustc_hash::FxHashMap;

use super::kernel_half::{self, Begun};
use super::locations::Locations;
use super::off_cpu::OffCpu;
use super::repeats::{self, Repeats};
use super::stacks::{Doubt, Stacks};
use super::user_half;
use crate::capture::{Sample, host};
use crate::process::AddressSpace;
use crate::target::{Cgroups, procfs};

/// Unused tasks are dropped once the tasks have doubled and then grown by this many.
const TASKS_BEFORE_DROPPING: usize = 4096;

/// A task as the kernel described it. Its container may not be known yet.
#[derive(Clone, PartialEq, Eq, Hash)]
struct SeenTask {
    pid: u32,
    tid: u32,
    process: [u8; 16],
    thread: [u8; 16],
    executable: Option<Arc<str>>,
    cgroups: CgroupIds,
}

/// What to keep of the samples.
#[derive(Clone, Copy)]
pub struct Keep {
    pub idle: bool,
    /// For stacks and rows together. Time off the CPU has as many rows again.
    pub bytes: usize,
}

impl Keep {
    /// They get up to a quarter.
    fn rows(self) -> usize {
        MAX_ROWS.min(self.bytes / 4 / 160)
    }
}

pub struct Samples {
    /// When sampling began.
    pub start: u64,
    pub count: u64,
    keep: Keep,
    /// The most frames that the kernel's walkers return.
    kernel_limit: usize,
    stacks: Stacks,
    repeats: Repeats,
    tasks: Interner<SeenTask>,
    /// How many tasks were left when the unused ones were last dropped.
    tasks_in_use: usize,
    rows: Rows,
    pub off_cpu: OffCpu,
}

impl Samples {
    pub fn new(keep: Keep) -> Self {
        let limit = host::sysctl("kernel.perf_event_max_stack").unwrap_or(i64::MAX);
        Self {
            start: 0,
            count: 0,
            keep,
            kernel_limit: MAX_KERNEL_FRAMES.min(limit as usize).max(1),
            stacks: Stacks::new(keep.bytes / 4 * 3),
            repeats: Repeats::default(),
            tasks: Interner::default(),
            tasks_in_use: 0,
            rows: Rows::new(keep.rows()),
            off_cpu: OffCpu::new(keep.rows()),
        }
    }

    /// Returns the samples so far, and goes on from `time` with none.
    pub fn take(&mut self, time: u64) -> Self {
        std::mem::replace(self, Self { start: time, ..Self::new(self.keep) })
    }

    /// `None` for a sample of the idle loop that is not wanted.
    pub fn begin(&self, sample: &Sample, locations: &mut Locations) -> Option<Begun> {
        kernel_half::resolve(sample, locations, self.kernel_limit, self.keep.idle)
    }

    pub fn add(
        &mut self,
        sample: &Sample,
        begun: Begun,
        space: Option<&AddressSpace>,
        locations: &mut Locations,
    ) {
        let header = &sample.header;
        let idle = header.flags & flag::IDLE != 0;
        let task = self.tasks.intern(SeenTask {
            pid: header.pid,
            tid: header.tid,
            // Each CPU's idle task has a name of its own.
            process: if idle { *b"swapper\0\0\0\0\0\0\0\0\0" } else { header.process_name },
            thread: header.thread_name,
            executable: space.and_then(|space| space.executable.clone()),
            cgroups: header.cgroups,
        });
        if header.flags & flag::OFF_CPU != 0 {
            let (stack, doubt) =
                user_half::resolve(sample, begun, space, locations, self.kernel_limit);
            let unknown = Stack { frames: vec![locations.unknown()], ..Stack::default() };
            let [keys, unknown] = [(stack, doubt), (unknown, Doubt::None)].map(|(stack, doubt)| {
                let stack =
                    |why| self.stacks.intern(Stack { blocked: Some(why), ..stack.clone() }, doubt);
                Blocked::ALL.map(stack).map(|id| Key {
                    stack: id,
                    task: Id::at(task.index()),
                    cpu: Some(sample.cpu),
                })
            });
            return self.off_cpu.add_stack(header.tid, header.time, keys, unknown, self.start);
        }
        // Generated and interpreted code, and an exact address, can differ between equal stacks.
        let may_repeat = self.count >= repeats::FROM_SAMPLES
            && begun.generator.is_none()
            && sample.interpreted.is_none()
            && header.exact_address == 0;
        let known = may_repeat.then(|| self.repeats.find(sample, &begun.stack, space)).flatten();
        let stack = known.unwrap_or_else(|| {
            let (stack, doubt) =
                user_half::resolve(sample, begun, space, locations, self.kernel_limit);
            let stack = self.stacks.intern(stack, doubt);
            if may_repeat {
                self.repeats.add(stack);
            }
            stack
        });
        let key = Key { stack, task: Id::at(task.index()), cpu: Some(sample.cpu) };
        self.rows.add(key, header.time.saturating_sub(self.start), header.period);
        self.count += 1;
    }

    /// Gives up detail if there is too much. Every sample before `counted_until` has been added.
    pub fn shed(&mut self, counted_until: u64) {
        self.off_cpu.settle(counted_until, self.start);
        let mut merged = FxHashMap::default();
        let mut merged_task = |id: Id<Task>| {
            *merged.entry(id).or_insert_with(|| {
                let mut task = self.tasks[Id::at(id.index())].clone();
                if task.tid != 0 && !procfs::exists(task.tid) {
                    (task.tid, task.thread) = (0, task.process);
                    task.pid = if procfs::exists(task.pid) { task.pid } else { 0 };
                }
                Id::at(self.tasks.intern(task).index())
            })
        };
        self.rows.shed(&mut merged_task);
        self.off_cpu.settled.shed(&mut merged_task);
        if self.tasks.len() > 2 * self.tasks_in_use + TASKS_BEFORE_DROPPING {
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
        self.rows.renumber_tasks(&mut renumber);
        self.off_cpu.renumber_tasks(&mut renumber);
        self.tasks_in_use = self.tasks.len();
    }

    /// Fills in the stacks, tasks and rows of a profile that has its names.
    pub fn finish(self, cgroups: &Cgroups, profile: &mut Profile) {
        let seen = self.tasks.into_list();
        let place = |task: &SeenTask| cgroups.place(&task.cgroups).filter(|place| place.wanted);
        profile.tasks = (seen.iter())
            .map(|task| Task {
                pid: task.pid,
                tid: task.tid,
                process: until_nul(&task.process),
                thread: until_nul(&task.thread),
                executable: task.executable.as_deref().unwrap_or_default().into(),
                cgroup: place(task).map(|place| place.path.clone()).unwrap_or_default(),
                container: place(task).and_then(|place| place.containers.last().cloned()),
            })
            .collect();
        profile.recording.merged =
            Rows::merged(&[&self.rows, &self.off_cpu.estimates, &self.off_cpu.settled]);
        profile
            .recording
            .merged
            .extend(self.stacks.were_cut.then(|| "the outer frames of new stacks".into()));
        profile.rows = self.rows.finish(profile.recording.duration_nanoseconds);
        profile.rows.extend(self.off_cpu.finish(profile.recording.duration_nanoseconds));
        self.stacks.finish(profile);
        // Samples were kept while their cgroup was too new to judge.
        let is_wanted = |row: &Row| place(&seen[Id::at(row.task.index())]).is_some();
        if !profile.rows.iter().all(is_wanted) {
            // The names of their files and functions go too.
            *profile = merge::keep(profile, is_wanted);
        }
    }
}
