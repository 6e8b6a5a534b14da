//! The option that says where else debug files are.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use bpfprof_linux::os::files::check_folder;

#[derive(clap::Args)]
pub struct DebugDirs {
    /// Also look here for debug files and builds that are not stripped (repeatable)
    #[arg(long = "debug-dir", value_name = "DIR")]
    folders: Vec<PathBuf>,
}

impl DebugDirs {
    pub fn checked(&self) -> Result<&[PathBuf]> {
        for folder in &self.folders {
            check_folder(folder).map_err(|error| {
                anyhow!("--debug-dir {} is not a folder that can be read: {error}\n  give the folder that holds the debug files", folder.display())
            })?;
        }
        Ok(&self.folders)
    }
}
