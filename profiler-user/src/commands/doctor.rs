//! `bpfprof doctor`: tries what a recording needs, and says how to mend what fails.

use std::path::PathBuf;

use anyhow::Result;
use bpfprof_profile::Rate;
use bpfprof_profile::text::printable;
use rustix::thread::CapabilitySet;
use serde::Serialize;

use crate::capture::host::{self, Obstacle, Version};
use crate::capture::{Capture, Counter, Event, Settings};
use crate::os::{capabilities, limits};
use crate::symbols::kernel;
use crate::target::{self, Cgroups, Hierarchy, Request, Target, cpus};

const RATE: Rate = Rate::Frequency(99);

#[derive(clap::Args)]
pub struct Args {
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
    /// Also look for container names in this data or state folder of a runtime (repeatable)
    #[arg(long = "runtime-root", value_name = "DIR")]
    runtime_roots: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Recording works, and shows less.
    Warn,
    Fail,
    /// It needs something that failed.
    Skip,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    fix: Option<String>,
}

/// What a check found, or what stands in the way.
type Finding = Result<String, Obstacle>;

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    /// An obstacle gives the check the status `otherwise`.
    fn add(&mut self, name: &'static str, otherwise: Status, finding: Finding) {
        self.0.push(match finding {
            Ok(detail) => Check { name, status: Status::Ok, detail, fix: None },
            Err(Obstacle { cause, fix }) => {
                Check { name, status: otherwise, detail: cause, fix: Some(fix) }
            }
        });
    }

    fn add_unless_failed(
        &mut self,
        name: &'static str,
        otherwise: Status,
        find: impl FnOnce() -> Finding,
    ) {
        if self.failed() {
            let detail = "not tried, because of the failure above".into();
            return self.0.push(Check { name, status: Status::Skip, detail, fix: None });
        }
        self.add(name, otherwise, find());
    }

    fn failed(&self) -> bool {
        self.0.iter().any(|check| check.status == Status::Fail)
    }
}

/// Returns the exit status: 1 if recording cannot work.
pub fn run(args: &Args) -> Result<u8> {
    use Status::{Fail, Warn};
    host::raise_open_file_limit();
    limits::check_open_files()?;
    let (mut checks, sampler) = (Checks::default(), capabilities::raise());
    let said = |text: &str| text.to_owned();
    checks.add("kernel", Fail, host::check_kernel().map(|()| format!("Linux {}", host::release())));
    checks.add("btf", Fail, host::check_btf().map(|()| said(host::BTF_PATH)));
    checks.add(
        "lockdown",
        Fail,
        host::check_lockdown().map(|()| said("does not forbid reading kernel stacks")),
    );
    checks.add("privileges", Fail, host::check_privileges().map(|()| said("enough to record")));
    checks.add_unless_failed("perf-events", Fail, || {
        let paranoid = host::sysctl("kernel.perf_event_paranoid").unwrap_or_default();
        open(Counter::CLOCK)
            .map(|()| format!("they open, with kernel.perf_event_paranoid at {paranoid}"))
    });
    checks.add_unless_failed("bpf", Fail, || sample_once().map_err(Obstacle::from_error));
    checks.add_unless_failed("pmu", Warn, || {
        open(Counter::CYCLES).map(|()| said("cycles can be sampled"))
    });
    let limit = host::sysctl("kernel.perf_event_max_sample_rate").unwrap_or_default();
    checks.add(
        "sample-rate",
        Warn,
        host::check_rate(Rate::Frequency(999)).map(|()| format!("up to {limit} Hz")),
    );
    let walker = Version::running().check_user_reads();
    checks.add(
        "user-stacks",
        Warn,
        walker.map(|()| said("this kernel is not one of those that can freeze")),
    );
    checks.add(
        "kernel-names",
        Warn,
        kernel::check().map(|()| said("/proc/kallsyms shows addresses")),
    );
    checks.add("process-names", Warn, process_names());
    checks.add("cgroups", Warn, cgroup_mode());
    drop(sampler);
    checks.add("containers", Warn, containers(&args.runtime_roots).map_err(Obstacle::from_error));

    let text = if args.json {
        serde_json::to_string_pretty(
            &serde_json::json!({"ok": !checks.failed(), "checks": checks.0}),
        )?
    } else {
        checks.0.iter().map(line).collect::<Vec<_>>().join("\n")
    };
    crate::ui::print(text + "\n")?;
    Ok(checks.failed().into())
}

fn line(check: &Check) -> String {
    let status = ["ok", "warn", "FAIL", "skip"][check.status as usize];
    let fix = check.fix.as_ref().map_or(String::new(), |fix| format!("; {fix}"));
    printable(&format!("{status:<5} {:<14} {}{fix}", check.name, check.detail))
}

fn open(counter: Counter) -> Result<(), Obstacle> {
    let cpu = cpus::online().map_err(Obstacle::from_error)?.iter().next().unwrap_or(0);
    counter.open(RATE, cpu).map(drop).map_err(|error| counter.explain(error))
}

/// Loads the real program, and spins until it has sampled us.
fn sample_once() -> Result<String> {
    let target =
        Target::resolve(Request { pids: vec![std::process::id()], ..Request::default() }, None)?;
    let hierarchies = &Hierarchy::for_containers();
    let settings = Settings { hierarchies, ..Settings::plain(&target, RATE) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _inside = runtime.enter();
    let mut capture = Capture::open(&settings)?;
    capture.start();
    let (start, mut sampled) = (std::time::Instant::now(), false);
    while !sampled && start.elapsed().as_secs() < 5 {
        capture.drain(|_, event| sampled |= matches!(event, Event::Sample(_)));
    }
    anyhow::ensure!(sampled, "the program loads, and took no sample in 5 s");
    Ok("the program loads and takes samples".into())
}

fn process_names() -> Finding {
    if let Some(obstacle) = host::outside_pid_namespace() {
        return Err(obstacle);
    }
    match host::has(CapabilitySet::SYS_PTRACE) {
        true => Ok("every user's processes can be read".into()),
        false => Err(host::without_ptrace()),
    }
}

fn cgroup_mode() -> Finding {
    let mounts = target::cgroup_mounts();
    let v2 = mounts.iter().filter(|mount| mount.hierarchy == Hierarchy::V2).count();
    match (v2 > 0, mounts.len() > v2) {
        (true, true) => Ok("hybrid".into()),
        (true, false) => Ok("v2".into()),
        (false, true) => Ok("v1".into()),
        (false, false) => Err(Obstacle::new(
            "none is mounted, which --cgroup needs",
            "sudo mount -t cgroup2 none /sys/fs/cgroup",
        )),
    }
}

fn containers(runtime_roots: &[PathBuf]) -> Result<String> {
    let mut cgroups = Cgroups::resolve(&Request::default(), runtime_roots)?;
    let running = cgroups.running_containers();
    let nameless = running.iter().filter(|container| container.name.is_empty()).count();
    if nameless > 0 {
        let cause = format!("{nameless} of {} running have an id and no name", running.len());
        return Err(Obstacle::new(
            cause,
            "run as root, or record with --runtime-root DIR for the runtime's data folder",
        )
        .into());
    }
    let found: Vec<String> =
        cgroups.runtime_roots().iter().map(|root| root.display().to_string()).collect();
    Ok(match found.is_empty() {
        true => "no runtime's state was found".into(),
        false => format!("{} running; state in {}", running.len(), found.join(", ")),
    })
}
