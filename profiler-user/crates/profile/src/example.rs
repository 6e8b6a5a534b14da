//! Small profiles for tests, written as folded stacks.

use proptest::test_runner::{Config, RngSeed};

use super::interrupts::{Role, classify};
use super::*;

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Builds a profile from folded stacks. Each starts with its process, followed by its frames,
/// outermost first. `name_[k]` is a kernel frame, `?` is unsymbolized, and the first frame may be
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
    let kernel = profile.modules.push(kernel);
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
