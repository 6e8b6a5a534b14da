//! Saves snapshots: runs the programs in a guest until they dump core, and hands each core file to
//! the binary of `bpfprof-snapshots`. That binary is run and not linked, so xtask stays quick to build.

mod guest;
mod programs;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::build::Architecture;
use crate::install;
use crate::shell::{CommandExt, cargo};
use programs::{PROGRAMS, SnapshotProgram};

#[derive(clap::Args)]
pub struct Args {
    /// The programs to save a snapshot of, on both architectures [default: all]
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
    let programs: Vec<&SnapshotProgram> = if args.names.is_empty() {
        PROGRAMS.iter().collect()
    } else {
        args.names.iter().map(|name| find(name)).collect::<Result<_>>()?
    };
    for architecture in Architecture::ALL {
        let dumps = guest::dump_cores(architecture, &programs)?;
        for program in &programs {
            save(program.name, &dumps.cores.join(program.name), &dumps.root)?;
        }
    }
    Ok(())
}

fn find(name: &str) -> Result<&'static SnapshotProgram> {
    PROGRAMS.iter().find(|program| program.name == name).with_context(|| {
        let names: Vec<&str> = PROGRAMS.iter().map(|program| program.name).collect();
        format!("no program is named {name:?}\n  programs: {}", names.join(", "))
    })
}

fn save(name: &str, core: &Path, root: &Path) -> Result<()> {
    // cargo runs in the workspace, which need not be the user's working directory.
    let [core, root] = [std::path::absolute(core)?, std::path::absolute(root)?];
    cargo("run --quiet --package bpfprof-snapshots --").arg(name).args([core, root]).run()
}
