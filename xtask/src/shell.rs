//! Runs other programs.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
pub use bpfprof_tests::target_dir;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

/// Returns a command for a program and its fixed arguments, which are split at spaces.
pub fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().expect("a command has a program"));
    command.args(words);
    command
}

pub fn cargo(words: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(words.split_whitespace()).current_dir(workspace());
    command
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Returns a command that runs `program` as root, through sudo if needed, with the given
/// `NAME=value` variables.
pub fn as_root(variables: &[String], program: impl AsRef<OsStr>) -> Command {
    let mut command = command(if is_root() { "env" } else { "sudo env" });
    // sudo resets these, and tests and benchmarks compile programs.
    for name in ["PATH", "CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "CARGO_TARGET_DIR"] {
        command.args(std::env::var(name).map(|value| format!("{name}={value}")));
    }
    command.args(variables).arg(program);
    command
}

pub fn on_path(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .any(|folder| folder.join(program).is_file())
}

pub trait CommandExt {
    /// Runs to the end, and fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;
    /// Like `run`, and returns the program's standard output.
    fn read(&mut self) -> Result<String>;
}

impl CommandExt for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start {self:?}"))?;
        ensure!(status.success(), "{self:?} ended with {status}");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot start {self:?}"))?;
        ensure!(output.status.success(), "{self:?} ended with {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
