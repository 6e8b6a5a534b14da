//! Turns each sample into a stack, a task and a row.

use std::rc::Rc;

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
use crate::profile::rows::{Key, MAX_ROWS, Rows};
use crate::profile::text::until_nul;
use crate::profile::{Blocked, Id, Interner, Profile, Stack, Task};
use crate::target::{Cgroups, procfs};

/// A task as the kernel described it. Its container may not be known yet.
#[derive(Clone, PartialEq, Eq, Hash)]
struct SeenTask {
    pid: u32,
    tid: u32,
    process: [u8; 16],
    thread: [u8; 16],
    executable: Option<Rc<str>>,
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
            let unknown = Stack { frames: vec![locations.user(None)], ..Stack::default() };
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

    pub fn shed(&mut self) {
        let mut merged = FxHashMap::default();
        self.rows.shed(|id| {
            *merged.entry(id).or_insert_with(|| {
                let mut task = self.tasks[Id::at(id.index())].clone();
                if task.tid != 0 && !procfs::exists(task.tid) {
                    (task.tid, task.thread) = (0, task.process);
                    task.pid = if procfs::exists(task.pid) { task.pid } else { 0 };
                }
                Id::at(self.tasks.intern(task).index())
            })
        });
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
        profile.recording.merged = Rows::merged(&[&self.rows, &self.off_cpu.rows]);
        profile
            .recording
            .merged
            .extend(self.stacks.were_cut.then(|| "the outer frames of new stacks".into()));
        profile.rows = self.rows.finish(profile.recording.duration_nanoseconds);
        profile.rows.extend(self.off_cpu.finish(profile.recording.duration_nanoseconds));
        // Samples were kept while their cgroup was too new to judge.
        profile.rows.retain(|row| place(&seen[Id::at(row.task.index())]).is_some());
        self.stacks.finish(profile);
    }
}
