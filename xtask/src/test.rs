//! The whole check: formatting, lints, unit tests and end-to-end tests.

use anyhow::Result;
use bpfprof_tests::recording::BINARY_VARIABLE;

use crate::install::{self, Need};
use crate::shell::{Run, as_root, cargo};
use crate::{build, ebpf};

const HOST_NEEDS: &[Need] = &[
    ("gcc", "gcc"),
    ("g++", "g++"),
    ("runc", "runc"),
    ("go", "golang-go"),
    ("script", "bsdutils"),
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Lints,
    Unit,
    Host,
}

#[derive(clap::Args)]
pub struct Args {
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Run only the end-to-end tests whose names have one of these in them
    filters: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let wanted = |part| args.only.is_empty() || args.only.contains(&part);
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
        on_host(&args.filters)?;
    }
    Ok(())
}

fn on_host(filters: &[String]) -> Result<()> {
    install::packages(HOST_NEEDS)?;
    let tests =
        build::executable(&mut cargo("test --locked --no-run --package bpfprof-tests --test e2e"))?;
    let mut variables = vec![format!("{BINARY_VARIABLE}={}", build::release()?.display())];
    // sudo resets these, and the tests compile programs.
    variables.push(format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH")?));
    for name in ["RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "CARGO_TARGET_DIR"] {
        variables.extend(std::env::var(name).map(|value| format!("{name}={value}")));
    }
    as_root(&variables, tests).args(filters).run()
}
