//! The option that says where else debug files are.

use std::path::PathBuf;

use anyhow::{Result, ensure};

#[derive(clap::Args)]
pub struct DebugDirs {
    /// Also look here for debug files and builds that are not stripped (repeatable)
    #[arg(long = "debug-dir", value_name = "DIR")]
    folders: Vec<PathBuf>,
}

impl DebugDirs {
    pub fn checked(&self) -> Result<&[PathBuf]> {
        for folder in &self.folders {
            ensure!(
                folder.is_dir(),
                "--debug-dir {} is not a folder\n  give the folder that holds the debug files",
                folder.display()
            );
        }
        Ok(&self.folders)
    }
}
