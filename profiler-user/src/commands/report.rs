//! `bpfprof report`: draws a stored profile again.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use super::debug_dirs::DebugDirs;
use super::show::{Fallback, Show};
use crate::formats::pprof;
use crate::profile::Profile;
use crate::profile::summary::Summary;
use crate::symbols::later;
use crate::ui::Verbosity;

#[derive(clap::Args)]
pub struct Args {
    /// A profile that bpfprof stored
    profile: PathBuf,
    #[command(flatten)]
    debug_dirs: DebugDirs,
    #[command(flatten)]
    show: Show,
    #[command(flatten)]
    verbosity: Verbosity,
}

pub fn run(args: &Args) -> Result<()> {
    args.verbosity.install_logger();
    let mut outputs = args.show.outputs(Fallback::Table, std::slice::from_ref(&args.profile))?;
    let mut profile = load(&args.profile).map_err(|error| {
        let denied = error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|it| it.kind() == std::io::ErrorKind::PermissionDenied);
        let fix = if denied {
            "a profile is for its owner alone; use sudo, or chown it"
        } else {
            "give a profile.pb.gz that `bpfprof record` wrote"
        };
        anyhow!("cannot read {}: {error:#}\n  {fix}", args.profile.display())
    })?;
    later::add_names(&mut profile, args.debug_dirs.checked()?);
    outputs.write_drawings(&args.show.drawing(&profile));
    outputs.write_summary(&Summary::of(&profile));
    outputs.finish()
}

fn load(path: &Path) -> Result<Profile> {
    let file = std::fs::File::open(path)?;
    let too_large = "it is larger than the limit of 1 GiB";
    ensure!(file.metadata()?.len() <= pprof::MAX_BYTES, too_large);
    let mut bytes = Vec::new();
    ensure!(
        file.take(pprof::MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 <= pprof::MAX_BYTES,
        too_large
    );
    pprof::read(&bytes)
}
