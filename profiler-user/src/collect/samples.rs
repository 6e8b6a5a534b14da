//! Turns each sample into a stack, a task and a row.

use std::rc::Rc;

use profiler_ebpf::config::CgroupIds;
use profiler_ebpf::unwind::WalkEnd;
use profiler_ebpf::wire::{MAX_KERNEL_FRAMES, SampleHeader, flag};
use rustc_hash::FxHashMap;

use super::locations::Locations;
use super::start_code;
use crate::capture::{Sample, host};
use crate::process::AddressSpace;
use crate::profile::interrupts::{Context, Interrupt, Role, Vector, classify};
use crate::profile::rows::{Key, MAX_ROWS, Rows};
use crate::profile::text::until_nul;
use crate::profile::{Id, Interner, Profile, Stack, StackEnd, Task};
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

/// A stack, and whether its frame pointers ended in a zero. Only names can tell if that is a root.
type SeenStack = (Stack, bool);

pub struct Samples {
    /// When sampling began.
    pub start: u64,
    pub count: u64,
    keep_idle: bool,
    /// The most frames that the kernel's walkers return.
    kernel_limit: usize,
    stacks: Interner<SeenStack>,
    tasks: Interner<SeenTask>,
    rows: Rows,
    /// Reused, so that a sample whose stack is known allocates nothing.
    scratch: (SeenStack, Vec<Role>),
}

impl Samples {
    pub fn new(keep_idle: bool) -> Self {
        let limit = host::sysctl("kernel.perf_event_max_stack").unwrap_or(i64::MAX);
        Self {
            start: 0,
            count: 0,
            keep_idle,
            kernel_limit: MAX_KERNEL_FRAMES.min(limit as usize).max(1),
            stacks: Interner::default(),
            tasks: Interner::default(),
            rows: Rows::new(MAX_ROWS),
            scratch: <_>::default(),
        }
    }

    pub fn add(
        &mut self,
        sample: &Sample,
        space: Option<&AddressSpace>,
        locations: &mut Locations,
    ) {
        let header = &sample.header;
        self.read_kernel_half(sample, locations);
        let idle = header.flags & flag::IDLE != 0;
        if idle && !self.keep_idle && self.scratch.0.0.interrupt.is_none() {
            return;
        }
        self.read_user_half(sample, space, locations);
        self.scratch.0.0.exact = match header.exact_address {
            0 => None,
            address if (address as i64) < 0 => Some(locations.kernel(address).location),
            address => Some(locations.user(space.and_then(|space| space.code_at(address)))),
        };
        let task = self.tasks.intern(SeenTask {
            pid: header.pid,
            tid: header.tid,
            // Each CPU's idle task has a name of its own.
            process: if idle { *b"swapper\0\0\0\0\0\0\0\0\0" } else { header.process_name },
            thread: header.thread_name,
            executable: space.and_then(|space| space.executable.clone()),
            cgroups: header.cgroups,
        });
        let stack = self.stacks.intern_ref(&self.scratch.0);
        let key =
            Key { stack: Id::at(stack.index()), task: Id::at(task.index()), cpu: Some(sample.cpu) };
        self.rows.add(key, header.time.saturating_sub(self.start), header.period);
        self.count += 1;
    }

    fn read_kernel_half(&mut self, sample: &Sample, locations: &mut Locations) {
        let (mut addresses, hidden) = (sample.halves().0, locations.kernel_symbols().are_hidden());
        if hidden {
            // Without names or a known base, one frame says as much as all of them.
            addresses = &addresses[..addresses.len().min(1)];
        }
        let ((stack, _), roles) = &mut self.scratch;
        stack.frames.clear();
        roles.clear();
        let mut interrupted = true;
        for address in addresses {
            // A return address points past its call, which may be the next function's first byte.
            let frame = locations.kernel(address.wrapping_sub((!interrupted).into()));
            stack.frames.push(frame.location);
            roles.push(frame.role);
            interrupted = frame.saves_registers;
        }
        stack.kernel_frames = addresses.len();
        stack.kernel_truncated = !hidden && addresses.len() >= self.kernel_limit;
        let traced = traced_interrupt(&sample.header, addresses.len());
        stack.interrupt = match (classify(roles), traced) {
            _ if hidden => traced,
            // Between the tracepoints, a vector's time includes the code that calls its handler.
            (
                Some(Interrupt { context: Context::Softirq(None), frames }),
                Some(Interrupt { context: context @ Context::Softirq(_), .. }),
            ) => Some(Interrupt { context, frames }),
            (named, _) => named,
        };
    }

    fn read_user_half(
        &mut self,
        sample: &Sample,
        space: Option<&AddressSpace>,
        locations: &mut Locations,
    ) {
        let ((stack, ended_in_zero), roles) = &mut self.scratch;
        let (addresses, mut end) = match roles.contains(&Role::Loader) {
            true => (&[][..], WalkEnd::NoUserHalf),
            false => (sample.halves().1, WalkEnd::from_wire(sample.header.walk_end)),
        };
        if sample.header.flags & flag::KERNEL_WALKED != 0 && addresses.len() >= self.kernel_limit {
            end = WalkEnd::TooDeep;
        }
        for (depth, address) in addresses.iter().enumerate() {
            let address = address.wrapping_sub((depth > 0).into());
            let code = space.and_then(|space| space.code_at(address));
            // What is not in executable memory is no return address: the walk had left the stack.
            if code.is_none() && depth > 0 {
                end = WalkEnd::Lost;
                break;
            }
            stack.frames.push(locations.user(code));
        }
        *ended_in_zero = end == WalkEnd::ZeroFramePointer;
        stack.end = match end {
            WalkEnd::NoUserHalf => StackEnd::Root,
            WalkEnd::TooDeep => StackEnd::Truncated,
            WalkEnd::ZeroFramePointer | WalkEnd::Lost => StackEnd::Broken,
        };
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
        profile.recording.merged = self.rows.merged();
        profile.rows = self.rows.finish(profile.recording.duration_nanoseconds);
        // Samples were kept while their cgroup was too new to judge.
        profile.rows.retain(|row| place(&seen[Id::at(row.task.index())]).is_some());
        let settle = |(mut stack, ended_in_zero): SeenStack| {
            if stack.end == StackEnd::Broken && start_code::ends(profile, &stack, ended_in_zero) {
                stack.end = StackEnd::Root;
            }
            stack
        };
        let stacks = self.stacks.into_list().into_iter().map(settle).collect();
        profile.stacks = stacks;
    }
}

/// The handler that the tracepoints saw a sample in.
fn traced_interrupt(header: &SampleHeader, frames: usize) -> Option<Interrupt> {
    let softirq =
        header.softirq.checked_sub(1).map(|number| Context::Softirq(Vector::numbered(number)));
    let context = (header.flags & flag::IN_HARDIRQ != 0).then_some(Context::Hardirq).or(softirq)?;
    (frames > 0).then_some(Interrupt { context, frames })
}
