//! Reads the profiles that are named on the command line.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use crate::formats::input;
use crate::profile::Profile;

pub fn load_all(paths: &[PathBuf]) -> Result<Vec<Profile>> {
    paths.iter().map(|path| load(path)).collect()
}

pub fn load(path: &Path) -> Result<Profile> {
    read(path).and_then(|bytes| input::read(&bytes)).map_err(|error| {
        let fix = match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
            Some(ErrorKind::PermissionDenied) => {
                "a profile is for its owner alone; use sudo, or chown it"
            }
            _ => "give a whole pprof profile, or lines such as `main;parse 12`",
        };
        anyhow!("cannot read {}: {error:#}\n  {fix}", path.display())
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let too_large = "it is larger than the limit of 1 GiB";
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        ensure!(path.metadata()?.len() <= input::MAX_BYTES, too_large);
        Box::new(std::fs::File::open(path)?)
    };
    let mut bytes = Vec::new();
    ensure!(
        source.take(input::MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 <= input::MAX_BYTES,
        too_large
    );
    Ok(bytes)
}
