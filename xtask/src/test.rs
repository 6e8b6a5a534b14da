//! The whole check: formatting, lints, unit tests and end-to-end tests.

use std::process::Command;

use anyhow::{Result, ensure};
use bpfprof_tests::recording::BINARY_VARIABLE;

use crate::build::{Architecture, Static};
use crate::guest::{GUESTS, Guest};
use crate::install::{self, Need};
use crate::shell::{Run, as_root, cargo, command, workspace};
use crate::{build, dist, ebpf};

/// The tests know what these versions do, so they take them from Debian and not from the caller's path.
const SYSTEM_PATH: &str = "/usr/lib/jvm/default-java/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const HOST_NEEDS: &[Need] = &[
    ("/usr/bin/gcc", "gcc"),
    ("/usr/bin/g++", "g++"),
    ("/usr/sbin/runc", "runc"),
    ("/usr/lib/go/bin/go", "golang-go"),
    ("/usr/bin/script", "bsdutils"),
    ("/usr/bin/perf", "linux-perf"),
    ("/usr/bin/llvm-symbolizer", "llvm"),
    ("/usr/bin/debuginfod", "debuginfod"),
    ("/usr/bin/dwz", "dwz"),
    ("/usr/bin/chromium", "chromium"),
    ("/usr/bin/gdb", "gdb"),
    ("/usr/bin/python3", "python3"),
    ("/usr/bin/node", "nodejs"),
    ("/usr/bin/redis-server", "redis-server"),
    ("/usr/sbin/nginx", "nginx-light"),
    ("/usr/bin/wrk", "wrk"),
    ("/usr/bin/pgbench", "postgresql"),
    ("/usr/lib/jvm/default-java/bin/javac", "default-jdk-headless"),
    ("/usr/bin/erlc", "erlang-base"),
    ("/usr/bin/php", "php-cli"),
    ("/usr/sbin/php-fpm8.2", "php-fpm"),
    ("/usr/bin/curl", "curl"),
    ("/usr/bin/openssl", "openssl"),
    ("/usr/bin/cgi-fcgi", "libfcgi-bin"),
    ("/usr/bin/xz", "xz-utils"),
    ("/sbin/setcap", "libcap2-bin"),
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
        install::from_conda_forge("go", &["go-nocgo=1.26"], &[])?;
    }
    if args.wants(Part::Lints) {
        // libFuzzer is C++.
        install::packages(&[("c++", "g++")])?;
        install::rustup("component", &["rustfmt", "clippy"])?;
        cargo("fmt --all --check").run()?;
        command(
            "rustfmt --check --edition 2024 tests/programs/mangled.rs tests/programs/varied.rs",
        )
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
    npm.current_dir(workspace().join("profiler-user/crates/formats/src/write/html/viewer"));
    npm
}

fn with_the_compiler(args: &Args) -> Result<()> {
    if args.wants(Part::Lints) {
        cargo("clippy --quiet --locked --workspace --all-targets -- -D warnings").run()?;
        cargo("build --quiet --locked --package bpfprof-fuzz").run()?;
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
        format!("PATH={SYSTEM_PATH}:{}", std::env::var("PATH")?),
    ];
    Ok(as_root(&variables, tests))
}
