//! `bpfprof doctor`: tries what a recording needs, and says how to fix what fails.

use std::path::PathBuf;

use anyhow::Result;
use bpfprof_linux::capture::features::{self, Feature, FeatureText, Features};
use bpfprof_linux::capture::{Capture, CaptureOptions, Counter, Record};
use bpfprof_linux::containers::{Hierarchy, cgroupfs};
use bpfprof_linux::filter::{CgroupFilter, Target, TargetRequest, cpus};
use bpfprof_linux::os::{capabilities, limits};
use bpfprof_linux::preflight::{self, KernelVersion, PreflightError};
use bpfprof_pipeline::Event;
use bpfprof_profile::Rate;
use bpfprof_profile::text::printable;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use serde::Serialize;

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
    /// Recording works, but it shows less or costs more.
    Warn,
    Fail,
    /// The check depends on one that failed.
    Skip,
}

#[derive(Serialize)]
struct CheckResult {
    name: &'static str,
    status: Status,
    detail: String,
    fix: Option<String>,
}

/// The detail of a check that passed, or the cause and the fix of one that did not.
type CheckOutcome = Result<String, PreflightError>;

#[derive(Default)]
struct Checks(Vec<CheckResult>);

impl Checks {
    /// Adds a check, whose status is `otherwise` if it did not pass.
    fn add(&mut self, name: &'static str, otherwise: Status, finding: CheckOutcome) {
        self.0.push(match finding {
            Ok(detail) => CheckResult { name, status: Status::Ok, detail, fix: None },
            Err(PreflightError { cause, fix }) => {
                CheckResult { name, status: otherwise, detail: cause, fix: Some(fix) }
            }
        });
    }

    fn add_unless_failed(
        &mut self,
        name: &'static str,
        otherwise: Status,
        find: impl FnOnce() -> CheckOutcome,
    ) {
        if self.failed() {
            let detail = "not tried, because of the failure above".into();
            return self.0.push(CheckResult { name, status: Status::Skip, detail, fix: None });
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
    preflight::raise_limits();
    limits::check_open_files()?;
    let (mut checks, raised) = (Checks::default(), capabilities::raise());
    let detail = |text: &str| text.to_owned();
    checks.add(
        "kernel",
        Fail,
        Features::check_required().map(|()| format!("Linux {}", preflight::kernel_release())),
    );
    checks.add("btf", Fail, preflight::check_btf().map(|()| detail(preflight::BTF_PATH)));
    checks.add(
        "lockdown",
        Fail,
        preflight::check_lockdown().map(|()| detail("does not forbid reading kernel stacks")),
    );
    checks.add(
        "privileges",
        Fail,
        preflight::check_privileges().map(|()| detail("enough to record")),
    );
    checks.add_unless_failed("perf-events", Fail, || {
        let paranoid = preflight::sysctl("kernel.perf_event_paranoid").unwrap_or_default();
        open(&Counter::CLOCK)
            .map(|()| format!("they open, with kernel.perf_event_paranoid at {paranoid}"))
    });
    checks.add_unless_failed("locked-memory", Warn, locked_memory);
    let features = if checks.failed() { None } else { Some(Features::probe()?) };
    for feature in Feature::ALL {
        let is_present = features.is_some_and(|features| features.has(feature));
        checks.add_unless_failed(feature.text().name, Warn, || describe(feature, is_present));
    }
    checks.add_unless_failed("bpf", Fail, || sample_once().map_err(PreflightError::from_error));
    checks.add_unless_failed("pmu", Warn, || {
        open(&Counter::CYCLES).map(|()| detail("cycles can be sampled"))
    });
    let limit = preflight::sysctl(preflight::MAX_RATE_SYSCTL).unwrap_or_default();
    checks.add(
        "sample-rate",
        Warn,
        preflight::check_rate(Rate::Frequency(999)).map(|()| format!("up to {limit} Hz")),
    );
    let walker = KernelVersion::running().check_user_reads();
    checks.add(
        "user-stacks",
        Warn,
        walker.map(|()| detail("this kernel is not one of those that can freeze")),
    );
    checks.add(
        "kernel-names",
        Warn,
        preflight::check_kernel_symbols().map(|()| detail("/proc/kallsyms shows addresses")),
    );
    checks.add("process-names", Warn, process_names());
    checks.add("cgroups", Warn, cgroup_mode());
    drop(raised);
    checks.add(
        "containers",
        Warn,
        containers(&args.runtime_roots).map_err(PreflightError::from_error),
    );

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

fn line(check: &CheckResult) -> String {
    let status = ["ok", "warn", "FAIL", "skip"][check.status as usize];
    let fix = check.fix.as_ref().map_or(String::new(), |fix| format!("; {fix}"));
    printable(&format!("{status:<5} {:<14} {}{fix}", check.name, check.detail))
}

fn describe(feature: Feature, is_present: bool) -> CheckOutcome {
    let FeatureText { what, loss, since, .. } = feature.text();
    if is_present {
        return Ok(format!("the kernel has {what}, without which {loss}"));
    }
    Err(PreflightError::new(
        format!("the kernel lacks {what}, so {loss}"),
        format!("the stacks are the same, and Linux {since} has it"),
    ))
}

fn locked_memory() -> CheckOutcome {
    /// This is enough for the buffers and the tables on a host of 64 CPUs, at the default rate.
    const AMPLE_BYTES: u64 = 64 << 20;
    match getrlimit(Resource::Memlock).current {
        _ if !features::maps_are_locked_memory() => {
            Ok("BPF maps do not count against `ulimit -l`".into())
        }
        Some(bytes @ ..AMPLE_BYTES) => Err(PreflightError::new(
            format!(
                "BPF maps count against `ulimit -l`, which is {} KiB, so they may not fit",
                bytes >> 10
            ),
            "use sudo, or raise it",
        )),
        _ => Ok("BPF maps count against `ulimit -l`, which is high enough".into()),
    }
}

fn open(event: &Counter) -> Result<(), PreflightError> {
    let cpu = cpus::online().map_err(PreflightError::from_error)?.iter().next().unwrap_or(0);
    event.open(RATE, cpu).map(drop).map_err(|error| event.explain(error))
}

/// Loads the real BPF program, and spins until it has sampled this process.
fn sample_once() -> Result<String> {
    let target = Target::resolve(
        TargetRequest { pids: vec![std::process::id()], ..TargetRequest::default() },
        None,
    )?;
    let hierarchies = &Hierarchy::for_containers();
    let options = CaptureOptions { hierarchies, ..CaptureOptions::cpu_clock(&target, RATE) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _inside = runtime.enter();
    let mut capture = Capture::open(&options)?;
    capture.set_sampling(true);
    let (start, mut sampled) = (std::time::Instant::now(), false);
    while !sampled && start.elapsed().as_secs() < 5 {
        capture
            .drain_rings(|_, record| sampled |= matches!(record, Record::Event(Event::Sample(_))));
    }
    anyhow::ensure!(sampled, "the program loads, and took no sample in 5 s");
    Ok("the program loads and takes samples".into())
}

fn process_names() -> CheckOutcome {
    if let Some(error) = preflight::outside_pid_namespace() {
        return Err(error);
    }
    match preflight::has_capability(CapabilitySet::SYS_PTRACE) {
        true => Ok("every user's processes can be read".into()),
        false => Err(preflight::without_ptrace()),
    }
}

fn cgroup_mode() -> CheckOutcome {
    let mounts = cgroupfs::mounts();
    let v2 = mounts.iter().filter(|mount| mount.hierarchy == Hierarchy::V2).count();
    match (v2 > 0, mounts.len() > v2) {
        (true, true) => Ok("hybrid".into()),
        (true, false) => Ok("v2".into()),
        (false, true) => Ok("v1".into()),
        (false, false) => Err(PreflightError::new(
            "none is mounted, which --cgroup needs",
            "sudo mount -t cgroup2 none /sys/fs/cgroup",
        )),
    }
}

fn containers(runtime_roots: &[PathBuf]) -> Result<String> {
    let mut cgroups = CgroupFilter::new(&TargetRequest::default(), runtime_roots)?;
    let running = cgroups.running_containers();
    let nameless = running.iter().filter(|container| container.name.is_empty()).count();
    if nameless > 0 {
        let mut cause = format!("{nameless} of {} running have an id and no name", running.len());
        if let Some(errors) = cgroups.container_index().describe_errors() {
            cause += &format!(", and some container state could not be read ({errors})");
        }
        return Err(PreflightError::new(
            cause,
            "run as root, or record with --runtime-root DIR for the runtime's data folder",
        )
        .into());
    }
    let found: Vec<String> = cgroups
        .container_index()
        .state_dirs_in_use()
        .iter()
        .map(|root| root.display().to_string())
        .collect();
    Ok(match found.is_empty() {
        true => "no runtime's state was found".into(),
        false => format!("{} running; state in {}", running.len(), found.join(", ")),
    })
}
