//! `bpfprof report`: draws stored profiles again.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use super::debug_dirs::DebugDirs;
use super::show::{Fallback, Show};
use crate::formats::pprof;
use crate::profile::summary::Summary;
use crate::profile::{Profile, merge};
use crate::symbols::later;
use crate::target::{Request, stored};
use crate::ui::Verbosity;

#[derive(clap::Args)]
pub struct Args {
    /// Profiles that bpfprof stored; - is standard input
    #[arg(required = true, value_name = "PROFILE")]
    profiles: Vec<PathBuf>,
    #[command(flatten)]
    debug_dirs: DebugDirs,
    #[command(flatten)]
    request: Request,
    #[command(flatten)]
    show: Show,
    #[command(flatten)]
    verbosity: Verbosity,
}

pub fn run(args: &Args) -> Result<()> {
    args.verbosity.install_logger();
    let mut outputs = args.show.outputs(Fallback::Table, &args.profiles)?;
    let mut profile =
        merge::merge(args.profiles.iter().map(|path| load(path)).collect::<Result<_>>()?)?;
    if args.request.describe().is_some() {
        profile = stored::select(&profile, &args.request)?;
    }
    later::add_names(&mut profile, args.debug_dirs.checked()?);
    let drawing = args.show.drawing(&profile);
    outputs.write_drawings(&drawing);
    outputs.write_summary(&Summary::of(&drawing.profile));
    outputs.finish()
}

fn load(path: &Path) -> Result<Profile> {
    read(path).and_then(|bytes| pprof::read(&bytes)).map_err(|error| {
        let fix = match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
            Some(ErrorKind::PermissionDenied) => {
                "a profile is for its owner alone; use sudo, or chown it"
            }
            _ => "give a profile.pb.gz that `bpfprof record` wrote",
        };
        anyhow!("cannot read {}: {error:#}\n  {fix}", path.display())
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let too_large = "it is larger than the limit of 1 GiB";
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        ensure!(path.metadata()?.len() <= pprof::MAX_BYTES, too_large);
        Box::new(std::fs::File::open(path)?)
    };
    let mut bytes = Vec::new();
    ensure!(
        source.take(pprof::MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 <= pprof::MAX_BYTES,
        too_large
    );
    Ok(bytes)
}
