//! Builds with cargo, and finds what was built.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, cargo};

pub fn release() -> Result<PathBuf> {
    executable(&mut cargo("build --release --package bpfprof"))
}

/// Runs a cargo command, and returns the last executable that it made.
pub fn executable(cargo: &mut Command) -> Result<PathBuf> {
    let messages = cargo.arg("--message-format=json-render-diagnostics").read()?;
    let path = |line| {
        Some(serde_json::from_str::<serde_json::Value>(line).ok()?["executable"].as_str()?.into())
    };
    messages.lines().rev().find_map(path).context("cargo made no executable")
}
