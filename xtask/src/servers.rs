//! Gets the real servers that the agent is tested with.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use bpfprof_tests::programs::{Go, source};

use crate::install;
use crate::shell::{CommandExt, target_dir};

/// Returns a command of the newer Go that may download modules, and makes static programs.
pub fn go() -> Command {
    let mut go = Command::new(Go::New.path());
    go.envs([("CGO_ENABLED", "0"), ("GOTOOLCHAIN", "local")]).env_remove("GOROOT");
    go
}

/// No package has the OpenTelemetry Collector, so a small one is built from its modules. Without optimization that
/// takes less time.
pub fn build_collector() -> Result<()> {
    let mut go = go();
    go.args([
        "build",
        "-buildvcs=false",
        "-gcflags=all=-N -l -dwarf=false",
        "-ldflags=-s -w",
        "-o",
    ]);
    go.arg(target_dir().join("collector/collector")).current_dir(source("collector")).run()
}

pub fn kubelet() -> Result<PathBuf> {
    install::from_conda_forge("kubelet", &["kubernetes-node=1.34"], &[])?;
    Ok(target_dir().join("kubelet/bin/kubelet"))
}
