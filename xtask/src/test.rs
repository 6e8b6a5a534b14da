//! The whole check: formatting, lints, unit tests and end-to-end tests.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bpfprof_tests::recording::BINARY_VARIABLE;

use crate::guest::GUESTS;
use crate::install::{self, Need};
use crate::shell::{Run, as_root, cargo};
use crate::{build, dist, ebpf};

const HOST_NEEDS: &[Need] = &[
    ("gcc", "gcc"),
    ("g++", "g++"),
    ("runc", "runc"),
    ("go", "golang-go"),
    ("script", "bsdutils"),
    ("perf", "linux-perf"),
    ("llvm-symbolizer", "llvm"),
    ("debuginfod", "debuginfod"),
    ("dwz", "dwz"),
    ("xz", "xz-utils"),
    ("/usr/share/doc/libc6-dbg/copyright", "libc6-dbg"),
];

const GUEST_NEEDS: &[Need] = &[
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("qemu-system-aarch64", "qemu-system-arm"),
    ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
    ("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"),
    ("gcc", "gcc"),
    ("cpio", "cpio"),
    ("xz", "xz-utils"),
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Lints,
    Unit,
    Host,
    Guests,
    Packages,
}

#[derive(clap::Args)]
pub struct Args {
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Run the end-to-end tests in this guest, and nothing else
    #[arg(long, conflicts_with = "only", value_parser = Vec::from_iter(GUESTS.iter().map(|guest| guest.name)))]
    guest: Option<String>,
    /// Run only the end-to-end tests whose names have one of these in them
    filters: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let wanted = |part| match args.guest {
        Some(_) => part == Part::Guests,
        None => args.only.is_empty() || args.only.contains(&part),
    };
    if wanted(Part::Lints) {
        install::rustup("component", &["rustfmt", "clippy"])?;
        cargo("fmt --all --check").run()?;
        cargo("clippy --locked --workspace --all-targets -- -D warnings").run()?;
        ebpf::clippy()?;
    }
    if wanted(Part::Unit) {
        cargo("test --locked --workspace --exclude bpfprof-tests").run()?;
    }
    if wanted(Part::Host) {
        install::packages(HOST_NEEDS)?;
        let mut tests = on_host(&build::release()?)?;
        tests.args(["--skip", "guest::", "--skip", "packages::"]).args(&args.filters).run()?;
    }
    if wanted(Part::Guests) {
        install::packages(GUEST_NEEDS)?;
        let chosen =
            GUESTS.iter().filter(|guest| args.guest.as_ref().is_none_or(|name| name == guest.name));
        let filters = if args.guest.is_some() { &args.filters[..] } else { &[] };
        chosen.into_iter().try_for_each(|guest| guest.test(filters))?;
    }
    if wanted(Part::Packages) {
        dist::build()?;
        on_host(&build::release()?)?.args(["--ignored", "packages::"]).run()?;
    }
    Ok(())
}

/// A command that runs the end-to-end tests on `binary`.
fn on_host(binary: &Path) -> Result<Command> {
    let tests = build::executable(cargo(build::BUILD_TESTS).arg("--locked"))?;
    let mut variables = vec![format!("{BINARY_VARIABLE}={}", binary.display())];
    // sudo resets these, and the tests compile programs.
    variables.push(format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH")?));
    for name in ["CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "CARGO_TARGET_DIR"] {
        variables.extend(std::env::var(name).map(|value| format!("{name}={value}")));
    }
    Ok(as_root(&variables, tests))
}
