//! Runs the end-to-end tests in QEMU guests: other kernels, another architecture, and whatever must
//! not be done to the host.

pub mod debian;
pub mod image;
pub mod qemu;

use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Result, ensure};

use crate::build::Architecture;
use debian::Source;

pub struct Guest {
    pub name: &'static str,
    pub architecture: Architecture,
    /// The Debian meta-package of the guest's kernel, and where it comes from.
    kernel: (&'static str, Source),
    /// QEMU's options for the CPUs.
    machine: &'static str,
    threads: Threads,
    /// The cgroup layout: `v1`, `v2` or `hybrid`.
    cgroups: &'static str,
    /// The Debian packages to install beside busybox. With none, the guest has no libc either. With systemd,
    /// that is its first process, and it has a kubelet too.
    packages: &'static [&'static str],
    /// The tests to run, by parts of their names.
    tests: &'static [&'static str],
}

/// How many of the host's threads run a guest's CPUs.
#[derive(Clone, Copy, PartialEq)]
enum Threads {
    /// The CPUs take turns. An x86 kernel patches its own code through an `int3`, and a CPU with a
    /// thread of its own can still run that instruction once it is gone, which kills or hangs the kernel.
    One,
    /// On one thread, arm64 is too slow for bpfprof to keep up with its workload.
    ForEachCpu,
}

const RUNC: &[&str] = &["runc", "libgcc-s1"];
const RUNC_AND_SCRIPTS: &[&str] = &[
    "runc",
    "libgcc-s1",
    "php8.2-cli",
    "python3.11",
    "ruby3.1",
    "perl-base",
    "openjdk-17-jre-headless",
];
/// Interpreters make a guest slow to boot, so only the oldest kernel and arm64 have them.
const NO_SCRIPTS: &str = "--skip core::php:: --skip core::scripts:: --skip core::java::";
/// These tests are slow and depend on no kernel or CPU, so only the first tier runs them.
pub const FEWER_CONTAINERS: &str =
    "--skip a_name_follows_its_container --skip a_pod_is_all --skip ranks_containers";

/// The slowest guests come first, so that the last ones end at about the same time.
pub const GUESTS: &[Guest] = &[
    Guest {
        name: "arm64",
        architecture: Architecture::Arm64,
        kernel: ("linux-image-cloud-arm64", Source::Own),
        machine: "-smp 2 -M virt,virtualization=on -cpu cortex-a72",
        threads: Threads::ForEachCpu,
        cgroups: "hybrid",
        packages: RUNC_AND_SCRIPTS,
        tests: &["core::", "guest::pmu::", "guest::verifier::", FEWER_CONTAINERS],
    },
    Guest {
        name: "5.10",
        architecture: Architecture::X86_64,
        kernel: ("linux-image-cloud-amd64", Source::Bullseye),
        machine: "-smp 2",
        threads: Threads::One,
        cgroups: "v2",
        packages: RUNC_AND_SCRIPTS,
        tests: &["core::", "a_module_that_is_loaded", "guest::verifier::", FEWER_CONTAINERS],
    },
    Guest {
        name: "engines",
        architecture: Architecture::X86_64,
        kernel: ("linux-image-6.12-cloud-amd64", Source::Own),
        machine: "-smp 2 -cpu max",
        threads: Threads::One,
        cgroups: "v2",
        packages: &["docker.io", "containerd", "podman", "runc"],
        tests: &["guest::engines::"],
    },
    Guest {
        name: "fleet",
        architecture: Architecture::X86_64,
        kernel: ("linux-image-6.12-cloud-amd64", Source::Own),
        machine: "-smp 2 -cpu max",
        threads: Threads::One,
        cgroups: "v2",
        packages: &["systemd", "dbus", "containerd", "runc"],
        tests: &["guest::fleet::"],
    },
    Guest {
        name: "6.1",
        architecture: Architecture::X86_64,
        kernel: ("linux-image-cloud-amd64", Source::Own),
        machine: "-smp 2",
        threads: Threads::One,
        cgroups: "v1",
        packages: RUNC,
        tests: &["core::", "guest::system::", FEWER_CONTAINERS, NO_SCRIPTS],
    },
    Guest {
        name: "6.12",
        architecture: Architecture::X86_64,
        kernel: ("linux-image-6.12-cloud-amd64", Source::Own),
        machine: "-smp 2",
        threads: Threads::One,
        cgroups: "v2",
        packages: RUNC,
        tests: &["core::containers::", "core::kernel::", "core::stacks::", FEWER_CONTAINERS],
    },
    Guest {
        name: "many-cpus",
        architecture: Architecture::X86_64,
        kernel: ("linux-image-6.12-cloud-amd64", Source::Own),
        machine: "-smp 40",
        threads: Threads::One,
        cgroups: "v2",
        packages: &[],
        tests: &["guest::many_cpus::"],
    },
    // Counting instructions makes QEMU slow, and this CPU model has pointer authentication.
    Guest {
        name: "arm64-exact",
        architecture: Architecture::Arm64,
        kernel: ("linux-image-6.12-cloud-arm64", Source::Own),
        machine: "-smp 1 -M virt -cpu max,pauth-impdef=on,sve=off -icount shift=0,sleep=off",
        threads: Threads::One,
        cgroups: "v2",
        packages: &[],
        tests: &["guest::exact::"],
    },
];

impl Guest {
    /// Such a guest is a part of `--only servers`, and not of the second tier.
    pub fn has_systemd(&self) -> bool {
        self.packages.contains(&"systemd")
    }

    /// Returns the kernel, and a folder with the packages.
    fn download(&self) -> Result<(debian::Kernel, PathBuf)> {
        let packages = [&["busybox-static"], self.packages].concat();
        Ok((
            debian::kernel(self.architecture, self.kernel.1, self.kernel.0)?,
            debian::packages(self.architecture, Source::Own, &packages)?,
        ))
    }

    /// Boots the guest and runs its tests, or with `filters`, only the tests that match.
    pub fn test(&self, filters: &[String]) -> Result<()> {
        let tests = if filters.is_empty() { self.tests.join(" ") } else { filters.join(" ") };
        // The guests share their caches of packages.
        static PREPARING: Mutex<()> = Mutex::new(());
        let (kernel, image) = {
            let _turn = PREPARING.lock();
            let (kernel, packages) = self.download()?;
            let image = image::build(self, &kernel, &packages, &tests)?;
            (kernel, image)
        };
        ensure!(
            qemu::boot(self, &kernel.image, &image)?,
            "the tests failed in guest {}",
            self.name
        );
        Ok(())
    }
}

fn second_tier() -> impl Iterator<Item = &'static Guest> {
    GUESTS.iter().filter(|guest| !guest.has_systemd())
}

pub fn download_all() -> Result<()> {
    second_tier().try_for_each(|guest| guest.download().map(drop))
}

/// Runs the second tier's guests, with no more threads at a time than there are CPUs, because a busy host pauses a
/// guest and spoils its counts. One guest's failure does not hide another's.
pub fn test_all() -> Result<()> {
    const MAX_AT_A_TIME: usize = 4;
    let cpus = std::thread::available_parallelism()?.get();
    let failures =
        [test_each(Threads::ForEachCpu, 1), test_each(Threads::One, cpus.min(MAX_AT_A_TIME))]
            .concat();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// Runs the guests that have `threads`, and returns their errors.
fn test_each(threads: Threads, at_a_time: usize) -> Vec<String> {
    let waiting = Mutex::new(second_tier().filter(|guest| guest.threads == threads));
    let next = || waiting.lock().expect("nothing panics under this lock").next();
    let run_some = || {
        let errors = std::iter::from_fn(next).filter_map(|guest| guest.test(&[]).err());
        Vec::from_iter(errors.map(|error| format!("{error:#}")))
    };
    std::thread::scope(|scope| {
        let runners = Vec::from_iter((0..at_a_time).map(|_| scope.spawn(run_some)));
        runners.into_iter().flat_map(|runner| runner.join().expect("a runner panicked")).collect()
    })
}
