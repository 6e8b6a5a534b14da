//! Saves snapshots: runs the programs in a guest until they dump core, and hands each core file to
//! the binary of `bpfprof-snapshots`. That binary is run and not linked, so xtask stays quick to build.

mod builds;
mod guest;
mod java;
mod programs;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::build::Architecture;
use crate::shell::{CommandExt, cargo};
use crate::{install, versions};
use programs::{Variant, runs};

#[derive(clap::Args)]
pub struct Args {
    /// The programs to save a snapshot of, such as python or python-3.8 [default: all]
    names: Vec<String>,
    /// Save this core file under the one name that is given, and run no program
    #[arg(long, value_name = "FILE", requires_all = ["names", "root"])]
    core: Option<PathBuf>,
    /// The root folder of the process that dumped the core file
    #[arg(long, value_name = "FOLDER", requires = "core")]
    root: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    install::packages(&[("gdb-multiarch", "gdb-multiarch")])?;
    if let (Some(core), Some(root)) = (&args.core, &args.root) {
        let [name] = &args.names[..] else { anyhow::bail!("--core takes one name") };
        return save(name, core, root);
    }
    for name in &args.names {
        let names = Vec::from_iter(runs().map(|run| run.name));
        ensure!(
            names.contains(name),
            "no program is named {name:?}\n  programs: {}",
            names.join(", ")
        );
    }
    let wanted = || runs().filter(|run| args.names.is_empty() || args.names.contains(&run.name));
    if wanted().any(|run| matches!(run.variant, Variant::FromConda)) {
        versions::install_script_builds()?;
    }
    if wanted().any(|run| matches!(run.variant, Variant::Java(_))) {
        install::packages(&[install::JDK])?;
        versions::install_jdks()?;
    }
    if wanted().any(|run| matches!(run.variant, Variant::Build(_))) {
        install::packages(&[install::ERLANG])?;
        versions::install_runtimes()?;
        versions::install_builds()?;
    }
    for architecture in Architecture::ALL {
        let is_x86_64 = architecture == Architecture::X86_64;
        let runs = Vec::from_iter(wanted().filter(|run| is_x86_64 || !run.is_for_x86_64_only()));
        if !runs.is_empty() {
            let dumps = guest::dump_cores(architecture, &runs)?;
            runs.iter()
                .try_for_each(|run| save(&run.name, &dumps.cores.join(&run.name), &dumps.root))?;
        }
    }
    Ok(())
}

fn save(name: &str, core: &Path, root: &Path) -> Result<()> {
    // cargo runs in the workspace, which need not be the user's working directory.
    let [core, root] = [std::path::absolute(core)?, std::path::absolute(root)?];
    cargo("run --quiet --release --package bpfprof-snapshots --").arg(name).args([core, root]).run()
}
