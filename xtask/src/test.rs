//! The two tiers of tests. The default tier is for every change, and `--matrix` runs the slow rest.

use std::process::Command;

use anyhow::Result;
use bpfprof_tests::recording::{BINARY_VARIABLE, FEATURES_VARIABLE};

use crate::build::{Architecture, StaticBuild};
use crate::guest::GUESTS;
use crate::install::{self, Requirement};
use crate::shell::{CommandExt, as_root, cargo, command, workspace};
use crate::{build, dist, ebpf, guest, servers, versions};

/// The tests know what these versions do, so they take them from Debian and not from the caller's path.
const SYSTEM_PATH: &str = "/usr/lib/jvm/default-java/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub const NEW_GO: &str = "go-nocgo=1.26";

const LIBFUZZER_NEEDS: &[Requirement] = &[("c++", "g++")];
const NPM: Requirement = ("npm", "npm");

const HOST_NEEDS: &[Requirement] = &[
    ("/usr/bin/gcc", "gcc"),
    ("/usr/bin/g++", "g++"),
    ("/usr/sbin/runc", "runc"),
    ("/usr/lib/go/bin/go", "golang-go"),
    ("/usr/bin/script", "bsdutils"),
    ("/usr/bin/perf", "linux-perf"),
    ("/usr/bin/llvm-symbolizer", "llvm"),
    ("/usr/bin/clang-22", "clang-22"),
    ("/usr/bin/llvm-profdata-22", "llvm-22"),
    ("/usr/bin/llvm-bolt-22", "bolt-22"),
    ("/usr/bin/debuginfod", "debuginfod"),
    ("/usr/bin/dwz", "dwz"),
    ("/usr/bin/chromium", "chromium"),
    ("/usr/bin/firefox-esr", "firefox-esr"),
    ("/usr/bin/gdb", "gdb"),
    ("/usr/bin/python3", "python3"),
    ("/usr/bin/ruby3.1", "ruby3.1"),
    ("/usr/bin/perl", "perl"),
    ("/usr/bin/node", "nodejs"),
    ("/usr/bin/redis-server", "redis-server"),
    ("/usr/sbin/nginx", "nginx-light"),
    ("/usr/bin/wrk", "wrk"),
    ("/usr/bin/pgbench", "postgresql"),
    install::JDK,
    install::ERLANG,
    ("/usr/lib/erlang/usr/include/erl_nif.h", "erlang-dev"),
    ("/usr/bin/php", "php-cli"),
    ("/usr/sbin/php-fpm8.2", "php-fpm"),
    ("/usr/bin/curl", "curl"),
    ("/usr/bin/openssl", "openssl"),
    ("/usr/bin/cgi-fcgi", "libfcgi-bin"),
    ("/usr/bin/xz", "xz-utils"),
    ("/usr/bin/musl-gcc", "musl-tools"),
    ("/usr/share/doc/libgmp-dev/copyright", "libgmp-dev"),
    ("/usr/share/doc/libboost-context1.74.0/copyright", "libboost-context1.74.0"),
    ("/usr/share/doc/libjemalloc-dev/copyright", "libjemalloc-dev"),
    ("/usr/share/doc/libgoogle-perftools-dev/copyright", "libgoogle-perftools-dev"),
    ("/usr/share/doc/libmimalloc2.0/copyright", "libmimalloc2.0"),
    ("/usr/bin/heaptrack", "heaptrack"),
    ("/usr/bin/gpg", "gpg"),
    ("/usr/bin/x264", "x264"),
    ("/usr/bin/cjpeg", "libjpeg-turbo-progs"),
    ("/sbin/setcap", "libcap2-bin"),
    ("/usr/share/doc/libc6-dbg/copyright", "libc6-dbg"),
];

const GUEST_NEEDS: &[Requirement] = &[
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("qemu-system-aarch64", "qemu-system-arm"),
    ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
    ("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"),
    ("gcc", "gcc"),
    install::JDK,
    ("/usr/lib/go/bin/go", "golang-go"),
    ("cpio", "cpio"),
    ("xz", "xz-utils"),
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// rustfmt, clippy, and eslint and tsc on the page's script
    Lints,
    /// Unit tests and the replay of snapshots, which need no root
    Unit,
    /// End-to-end tests on this machine
    Host,
    /// End-to-end tests with the other versions of runtimes
    Versions,
    /// The core tests on this machine, without the features that enterprise kernels lack
    Imitations,
    /// End-to-end tests in QEMU guests
    Guests,
    /// Tests of the tarballs and the .deb files
    Packages,
    /// The agent with a real Collector, systemd and kubelet. This is in neither tier, since CI has no time left for it
    Servers,
}

const DEFAULT_TIER: &[Part] = &[Part::Lints, Part::Unit, Part::Host];
const MATRIX_TIER: &[Part] = &[Part::Versions, Part::Imitations, Part::Guests, Part::Packages];

#[derive(clap::Args)]
pub struct Args {
    /// Run the second tier instead: other runtime versions, other kernels and packages
    #[arg(long, conflicts_with_all = ["only", "guest"])]
    matrix: bool,
    /// Run only these parts, of either tier
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Run the end-to-end tests in this guest, and nothing else
    #[arg(long, conflicts_with = "only", value_parser = Vec::from_iter(GUESTS.iter().map(|guest| guest.name)))]
    guest: Option<String>,
    /// Run only the end-to-end tests whose names have one of these in them
    filters: Vec<String>,
}

impl Args {
    fn parts(&self) -> &[Part] {
        match (&self.guest, &self.only[..], self.matrix) {
            (Some(_), ..) => &[Part::Guests],
            (None, [], false) => DEFAULT_TIER,
            (None, [], true) => MATRIX_TIER,
            (None, only, _) => only,
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    if args.matrix {
        prepare_matrix()?;
    } else if args.parts() == DEFAULT_TIER {
        return default_tier(&args.filters);
    }
    args.parts().iter().try_for_each(|part| match part {
        Part::Lints => lints(),
        Part::Unit => unit_tests(),
        Part::Host => host(&args.filters),
        Part::Versions => versions(&args.filters),
        Part::Imitations => imitations(),
        Part::Guests => guests(args),
        Part::Servers => real_servers(&args.filters),
        Part::Packages => {
            dist::build()?;
            on_host()?.args(["--ignored", "packages::"]).run()
        }
    })
}

/// Installing, and the end of a release build, leave CPUs idle, so they run beside the lints and the unit tests.
fn default_tier(filters: &[String]) -> Result<()> {
    // apt does one thing at a time, so the builds would otherwise wait for all of the tests' packages.
    install::packages(&[LIBFUZZER_NEEDS, &[NPM], &build::needs(Architecture::NATIVE)].concat())?;
    std::thread::scope(|scope| {
        let installing = scope.spawn(install_for_host);
        let building = scope.spawn(|| build::statically(Architecture::NATIVE).map(drop));
        lints()?;
        unit_tests()?;
        [installing, building]
            .into_iter()
            .try_for_each(|thread| thread.join().expect("it does not panic"))
    })?;
    host(filters)
}

fn unit_tests() -> Result<()> {
    install::packages(LIBFUZZER_NEEDS)?;
    // This links the fuzz target. Beside the tests, it shares their dependencies.
    cargo("build --quiet --locked --workspace --exclude bpfprof-tests --bins --tests").run()?;
    cargo("test --quiet --locked --workspace --exclude bpfprof-tests").run()
}

fn lints() -> Result<()> {
    install::packages(LIBFUZZER_NEEDS)?;
    install::rustup("component", &["rustfmt", "clippy"])?;
    install_viewer_tools()?;
    cargo("fmt --all --check").run()?;
    command("rustfmt --check --edition 2024 tests/programs/heap.rs tests/programs/mangled.rs tests/programs/varied.rs")
        .current_dir(workspace())
        .run()?;
    cargo("clippy --quiet --locked --workspace --all-targets -- -D warnings").run()?;
    cargo(
        "clippy --quiet --locked --package bpfprof-binary --examples --all-features -- -D warnings",
    )
    .run()?;
    ebpf::clippy()?;
    npm("run --silent check").run()
}

pub fn install_for_host() -> Result<()> {
    install_host_needs()?;
    versions::install_runtimes()
}

fn host(filters: &[String]) -> Result<()> {
    install_for_host()?;
    install_viewer_tools()?;
    on_host()?.args(["--skip", "guest::", "--skip", "packages::"]).args(filters).run()
}

/// Both tiers need the newer Go, because its `pprof` and its binaries serve as oracles.
fn install_host_needs() -> Result<()> {
    install::packages(HOST_NEEDS)?;
    install::from_conda_forge("go", &[NEW_GO], &[])
}

fn install_versions() -> Result<()> {
    install_host_needs()?;
    versions::install_php()?;
    versions::install_scripts()?;
    // The TypeScript compiler is one of the real programs.
    install_viewer_tools()?;
    versions::install_runtimes()?;
    versions::install_builds()?;
    versions::install_java()
}

/// Installing leaves the CPUs idle for much of the time, so the build for arm64 runs beside it.
fn prepare_matrix() -> Result<()> {
    install::packages(GUEST_NEEDS)?;
    std::thread::scope(|scope| {
        let building = scope.spawn(build::statically_for_all);
        install_versions()?;
        guest::download_all()?;
        building.join().expect("a build does not panic")
    })
}

fn versions(filters: &[String]) -> Result<()> {
    install_versions()?;
    let filters = if filters.is_empty() { &["::matrix_".into()] } else { filters };
    on_host()?.arg("--ignored").args(filters).run()?;
    let mut thread_locals = cargo("test --quiet --locked --workspace --exclude bpfprof-tests");
    thread_locals
        .args(["--test", "thread_locals", "--", "--ignored"])
        .envs(versions::libc_folders()?)
        .run()
}

/// The kernels of which no package can be had, each with the features that it lacks.
const IMITATED: [(&str, &str); 3] = [
    ("Linux 5.15 and RHEL 9", "growing-maps"),
    ("Linux 5.15 and RHEL 9 on arm64", "growing-maps,tail-calls"),
    ("RHEL 8.9", "growing-maps,task-registers"),
];

fn imitations() -> Result<()> {
    install_host_needs()?;
    IMITATED.into_iter().try_for_each(|(kernel, features)| {
        println!("\nimitating {kernel}, without {features}");
        on_host_with(&[format!("{FEATURES_VARIABLE}={features}")])?
            .arg("core::")
            .args(guest::FEWER_CONTAINERS.split(' '))
            .run()
    })
}

fn guests(args: &Args) -> Result<()> {
    install::packages(GUEST_NEEDS)?;
    match &args.guest {
        Some(name) => GUESTS
            .iter()
            .filter(|guest| guest.name == name)
            .try_for_each(|guest| guest.test(&args.filters)),
        None => {
            build::statically_for_all()?;
            guest::test_all()
        }
    }
}

fn real_servers(filters: &[String]) -> Result<()> {
    install_host_needs()?;
    install::packages(GUEST_NEEDS)?;
    servers::build_collector()?;
    let own = ["::collector_".into()];
    on_host()?.arg("--ignored").args(if filters.is_empty() { &own } else { filters }).run()?;
    let mut fleet = GUESTS.iter().filter(|guest| guest.has_systemd() && filters.is_empty());
    fleet.try_for_each(|guest| guest.test(&[]))
}

fn install_viewer_tools() -> Result<()> {
    install::packages(&[NPM])?;
    npm("install --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel error").run()
}

fn npm(words: &str) -> Command {
    let mut npm = command(&format!("npm {words}"));
    npm.current_dir(workspace().join("profiler-user/crates/formats/src/write/html/viewer"));
    npm
}

/// Returns a command that runs the end-to-end tests on this machine, with the binary that is
/// shipped.
fn on_host() -> Result<Command> {
    on_host_with(&[])
}

fn on_host_with(more_variables: &[String]) -> Result<Command> {
    let StaticBuild { binary, tests } = build::statically(Architecture::NATIVE)?;
    let variables = [
        format!("{BINARY_VARIABLE}={}", binary.display()),
        // A failure's message has its line, and a backtrace would bury it.
        "RUST_BACKTRACE=0".into(),
        format!("PATH={SYSTEM_PATH}:{}", std::env::var("PATH")?),
    ];
    Ok(as_root(&[&variables, more_variables].concat(), tests))
}
