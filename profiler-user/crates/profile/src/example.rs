//! Small profiles for tests, written as folded stacks.

use proptest::test_runner::{Config, RngSeed};

use super::interrupts::{Role, classify};
use super::*;

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Builds a profile from folded stacks. Each starts with its process, followed by its frames,
/// outermost first. `name_[k]` is a kernel frame, `name@libc` is in libc, `?` is unsymbolized, and the first frame may be
/// `[truncated]` or `[broken stack]`. The process `web` is in a container.
pub fn profile(stacks: &[(&str, u64)]) -> Profile {
    let recording = Recording {
        host: "box".into(),
        event: "cpu-clock".into(),
        rate: Rate::Frequency(100),
        target: "the whole machine".into(),
        duration_nanoseconds: 2_000_000_000,
        ..Recording::default()
    };
    let mut profile = Profile { recording, ..Profile::default() };
    let file = profile.modules.push(Module { path: "/lib/libfoo.so".into(), ..Module::default() });
    let kernel = Module { kind: ModuleKind::Kernel, path: "[kernel]".into(), ..Module::default() };
    let (kernel, mut libc) = (profile.modules.push(kernel), None);
    let (mut functions, mut locations) = (Interner::default(), Interner::default());
    let (mut all_stacks, mut tasks) = (Interner::default(), Interner::default());
    for (index, (folded, samples)) in stacks.iter().enumerate() {
        let (process, frames) = folded.split_once(';').expect("a process and a frame");
        let (mut stack, mut roles) = (Stack::default(), Vec::new());
        for frame in frames.rsplit(';') {
            let ends = [StackEnd::Truncated, StackEnd::Broken];
            if let Some(end) = ends.into_iter().find(|end| end.marker() == Some(frame)) {
                stack.end = end;
                continue;
            }
            let (name, module) =
                frame.strip_suffix("_[k]").map_or((frame, file), |name| (name, kernel));
            let (name, module) = name.strip_suffix("@libc").map_or((name, module), |name| {
                (
                    name,
                    *libc.get_or_insert_with(|| {
                        profile
                            .modules
                            .push(Module { path: "/lib/libc.so.6".into(), ..Module::default() })
                    }),
                )
            });
            roles.extend((module == kernel).then(|| Role::of(name)));
            let line = (name != "?")
                .then(|| Line { function: functions.intern(Function::named(name)), number: 0 });
            let offset = line.map_or(0, |line| 16 + line.function.index() as u64);
            let location = Location {
                module: Some(module),
                offset,
                lines: Vec::from_iter(line),
                function_start: 0,
            };
            stack.frames.push(locations.intern(location));
        }
        (stack.kernel_frames, stack.interrupt) = (roles.len(), classify(&roles));
        let container = Container { id: "3f2a".into(), name: "shop".into(), pod: None };
        let task = Task {
            pid: 7,
            tid: 8,
            process: process.into(),
            thread: "worker".into(),
            container: (process == "web").then_some(container),
            ..Task::default()
        };
        profile.rows.push(Row {
            stack: all_stacks.intern(stack),
            task: tasks.intern(task),
            cpu: Some(index as u32 % 2),
            slice: Slice { start: 0, length: 2_000_000_000 },
            samples: *samples,
            values: Values::of(SampleType::Cpu, samples * 10_000_000),
            waits: None,
        });
    }
    Profile {
        functions: functions.into_list(),
        locations: locations.into_list(),
        stacks: all_stacks.into_list(),
        tasks: tasks.into_list(),
        ..profile
    }
}

/// A folded stack, its state, when it waited in milliseconds, and the folded stack of its waker.
pub type ExampleWait<'a> = (&'a str, Blocked, std::ops::Range<u64>, Option<&'a str>);

/// Builds a profile of single waits.
pub fn waits(waits: &[ExampleWait]) -> Profile {
    let stacks =
        waits.iter().flat_map(|(stack, .., waker)| [(*stack, 0), (waker.unwrap_or(stack), 0)]);
    let mut all = profile(&Vec::from_iter(stacks));
    all.recording.sample_types = SampleType::ALL.into_iter().collect();
    let mut blocked = rustc_hash::FxHashMap::default();
    for ((_, state, span, waker), rows) in waits.iter().zip(std::mem::take(&mut all.rows).chunks(2))
    {
        let with_state = Stack { blocked: Some(*state), ..all.stacks[rows[0].stack].clone() };
        let stack =
            *blocked.entry(with_state.clone()).or_insert_with(|| all.stacks.push(with_state));
        let slice =
            Slice { start: span.start * 1_000_000, length: (span.end - span.start) * 1_000_000 };
        let waker = waker.map(|_| Waker { stack: rows[1].stack, task: Some(rows[1].task) });
        let waits = all.waits.push(Waits {
            count: 1,
            longest: slice.length,
            single: Some(SingleWait::default()),
            waker,
        });
        let values = Values::of(SampleType::OffCpu, slice.length);
        all.rows.push(Row { stack, slice, values, waits: Some(waits), ..rows[0] });
    }
    merge::keep(&all, |_| true)
}

/// Returns a profile with one stack of each kind.
pub fn mixed() -> Profile {
    profile(&[
        ("web;main;parse", 50),
        ("db;main;send;sys_send_[k]", 20),
        ("db;main;send;sys_send_[k];handle_softirqs_[k];net_rx_action_[k]", 15),
        ("db;main;asm_common_interrupt_[k];nvme_irq_[k]", 5),
        ("db;[broken stack];?", 6),
        ("kworker;kthread_[k]", 4),
    ])
}
