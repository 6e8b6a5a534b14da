//! Runs the end-to-end tests in QEMU guests: other kernels, another architecture, and whatever must
//! not be done to the host.

pub mod debian;
mod image;
mod qemu;

use anyhow::{Result, ensure};

use crate::build::Architecture;

pub struct Guest {
    pub name: &'static str,
    pub architecture: Architecture,
    /// The Debian meta-package of the guest's kernel.
    kernel: &'static str,
    /// QEMU's options for the CPUs.
    machine: &'static str,
    /// The cgroup layout: `v1`, `v2` or `hybrid`.
    cgroups: &'static str,
    /// The Debian packages to install beside busybox. With none, the guest has no libc either.
    packages: &'static [&'static str],
    /// The tests to run, by parts of their names.
    tests: &'static [&'static str],
}

const RUNC: &[&str] = &["runc", "libgcc-s1"];
/// runc is slow under emulation. These tests depend on no kernel or CPU, so only the host and one
/// guest run them.
const FEWER_CONTAINERS: &str =
    "--skip a_name_follows_its_container --skip a_pod_is_all --skip ranks_containers";

pub const GUESTS: &[Guest] = &[
    Guest {
        name: "6.1",
        architecture: Architecture::X86_64,
        kernel: "linux-image-cloud-amd64",
        machine: "-smp 2",
        cgroups: "v1",
        packages: RUNC,
        tests: &["core::", "guest::system::", FEWER_CONTAINERS],
    },
    Guest {
        name: "6.12",
        architecture: Architecture::X86_64,
        kernel: "linux-image-6.12-cloud-amd64",
        machine: "-smp 2",
        cgroups: "v2",
        packages: RUNC,
        tests: &["core::"],
    },
    Guest {
        name: "arm64",
        architecture: Architecture::Arm64,
        kernel: "linux-image-cloud-arm64",
        machine: "-smp 2 -M virt -cpu cortex-a72",
        cgroups: "hybrid",
        packages: RUNC,
        tests: &["core::", "guest::pmu::", FEWER_CONTAINERS],
    },
    // Counting instructions makes QEMU slow, and this CPU model has pointer authentication.
    Guest {
        name: "arm64-exact",
        architecture: Architecture::Arm64,
        kernel: "linux-image-6.12-cloud-arm64",
        machine: "-smp 1 -M virt -cpu max,pauth-impdef=on,sve=off -icount shift=0,sleep=off",
        cgroups: "v2",
        packages: &[],
        tests: &["guest::exact::"],
    },
    Guest {
        name: "engines",
        architecture: Architecture::X86_64,
        kernel: "linux-image-6.12-cloud-amd64",
        machine: "-smp 2 -cpu max",
        cgroups: "v2",
        packages: &["docker.io", "containerd", "podman", "runc"],
        tests: &["guest::engines::"],
    },
    Guest {
        name: "many-cpus",
        architecture: Architecture::X86_64,
        kernel: "linux-image-6.12-cloud-amd64",
        machine: "-smp 40 -accel tcg,thread=single",
        cgroups: "v2",
        packages: &[],
        tests: &["guest::many_cpus::"],
    },
];

impl Guest {
    /// Boots the guest and runs its tests, or with `filters`, only the tests that match.
    pub fn test(&self, filters: &[String]) -> Result<()> {
        println!("\nguest {}", self.name);
        let tests = if filters.is_empty() { self.tests.join(" ") } else { filters.join(" ") };
        let kernel = debian::kernel(self.architecture, self.kernel)?;
        let image = image::build(self, &kernel, &tests)?;
        ensure!(
            qemu::boot(self, &kernel.image, &image)?,
            "the tests failed in guest {}",
            self.name
        );
        Ok(())
    }
}
