//! The whole check: formatting, lints, unit tests and end-to-end tests.

use std::process::Command;

use anyhow::{Result, ensure};
use bpfprof_tests::recording::BINARY_VARIABLE;

use crate::build::{Architecture, Static};
use crate::guest::{GUESTS, Guest};
use crate::install::{self, Need};
use crate::shell::{Run, as_root, cargo, command, workspace};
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
    ("chromium", "chromium"),
    ("gdb", "gdb"),
    ("/usr/bin/python3", "python3"),
    ("redis-server", "redis-server"),
    ("nginx", "nginx-light"),
    ("wrk", "wrk"),
    ("pgbench", "postgresql"),
    ("javac", "default-jdk-headless"),
    ("erlc", "erlang-base"),
    ("php", "php-cli"),
    ("php-fpm8.2", "php-fpm"),
    ("openssl", "openssl"),
    ("cgi-fcgi", "libfcgi-bin"),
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

impl Args {
    fn wants(&self, part: Part) -> bool {
        match self.guest {
            Some(_) => part == Part::Guests,
            None => self.only.is_empty() || self.only.contains(&part),
        }
    }

    fn guests(&self) -> Result<()> {
        let filters = if self.guest.is_some() { &self.filters[..] } else { &[] };
        let named = |guest: &&Guest| self.guest.as_ref().is_none_or(|name| name == guest.name);
        if self.wants(Part::Guests) {
            GUESTS.iter().filter(named).try_for_each(|guest| guest.test(filters))
        } else {
            Ok(())
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let needs = [(Part::Host, HOST_NEEDS), (Part::Guests, GUEST_NEEDS)];
    install::packages(&Vec::from_iter(
        needs.iter().filter(|it| args.wants(it.0)).flat_map(|it| it.1).copied(),
    ))?;
    if args.wants(Part::Lints) || args.wants(Part::Host) {
        install::packages(&[("npm", "npm")])?;
        npm("install --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel error")
            .run()?;
    }
    if args.wants(Part::Host) {
        install::from_conda_forge(
            "runtimes",
            &["dotnet-sdk=10", "dotnet-runtime=10", "python=3.12", "pip"],
            &["pyroscope-io==1.4.0"],
        )?;
    }
    if args.wants(Part::Lints) {
        install::rustup("component", &["rustfmt", "clippy"])?;
        cargo("fmt --all --check").run()?;
        command("rustfmt --check --edition 2024 fuzz/parsers.rs tests/programs/mangled.rs tests/programs/varied.rs")
            .current_dir(workspace())
            .run()?;
    }
    let boots_all = args.wants(Part::Guests) && args.guest.is_none();
    if boots_all {
        build::statically_for_all()?;
    }
    // A guest leaves most of a core idle, which is enough for all that only needs the compiler.
    std::thread::scope(|scope| {
        let compiling = scope.spawn(|| {
            if boots_all {
                // This thread's children inherit its priority.
                rustix::process::nice(19)?;
            }
            with_the_compiler(args)
        });
        args.guests().and(compiling.join().expect("a failed step is an error"))
    })?;
    if args.wants(Part::Host) {
        on_host()?.args(["--skip", "guest::", "--skip", "packages::"]).args(&args.filters).run()?;
    }
    if args.wants(Part::Packages) {
        dist::build()?;
        on_host()?.args(["--ignored", "packages::"]).run()?;
    }
    Ok(())
}

fn npm(words: &str) -> Command {
    let mut npm = command(&format!("npm {words}"));
    npm.current_dir(workspace().join("profiler-user/src/formats/html/viewer"));
    npm
}

fn with_the_compiler(args: &Args) -> Result<()> {
    if args.wants(Part::Lints) {
        cargo("clippy --quiet --locked --workspace --all-targets -- -D warnings").run()?;
        ebpf::clippy()?;
        npm("run --silent check").run()?;
    }
    if args.wants(Part::Unit) {
        // Printed in one piece, so that a guest's lines do not run through it.
        let output = cargo("test --quiet --locked --workspace --exclude bpfprof-tests").output()?;
        print!(
            "{}{}",
            String::from_utf8_lossy(&output.stderr),
            String::from_utf8_lossy(&output.stdout)
        );
        ensure!(output.status.success(), "the unit tests failed");
    }
    Ok(())
}

/// A command that runs the end-to-end tests here, on the binary that is shipped.
fn on_host() -> Result<Command> {
    let Static { binary, tests } = build::statically(Architecture::NATIVE)?;
    let variables = [
        format!("{BINARY_VARIABLE}={}", binary.display()),
        format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH")?),
    ];
    Ok(as_root(&variables, tests))
}
