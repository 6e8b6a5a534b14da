//! Reads the profiles that are named on the command line.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bpfprof_formats::read;
use bpfprof_linux::os::limits;
use bpfprof_linux::perf_data;
use bpfprof_profile::Profile;
use bpfprof_profile::merge::{self, EventMismatch};
use rustix::fs::{MemfdFlags, memfd_create};

use super::filter_options::FilterOptions;
use super::rolling_folder;

/// How many of a folder's profiles are in memory at once, before they are merged.
const MERGED_AT_ONCE: usize = 128;

/// What a reader needs beside the file.
#[derive(Clone, Copy, Default)]
pub struct ReadOptions<'a> {
    /// Chooses among the sample types of another tool's profile, or the events of a `perf.data` file.
    pub weight: Option<&'a str>,
    /// Where the builds of a `perf.data` file may be.
    pub debug_dirs: &'a [PathBuf],
}

/// Reads each path as one profile. Of an agent's folder, only the files in `filter`'s range of time
/// are read and merged.
pub fn load_all(
    paths: &[PathBuf],
    filter: &FilterOptions,
    options: ReadOptions,
) -> Result<Vec<Profile>> {
    paths
        .iter()
        .map(
            |path| if path.is_dir() { load_folder(path, filter) } else { load_file(path, options) },
        )
        .collect()
}

pub fn load(path: &Path, debug_dirs: &[PathBuf]) -> Result<Profile> {
    let options = ReadOptions { weight: None, debug_dirs };
    merge_all(load_all(&[path.into()], &FilterOptions::default(), options)?)
}

pub fn merge_all(profiles: Vec<Profile>) -> Result<Profile> {
    merge::merge(profiles).map_err(advise_on_mismatch)
}

/// Adds the fix to an [`EventMismatch`], and returns any other error as it is.
pub fn advise_on_mismatch(error: anyhow::Error) -> anyhow::Error {
    if error.is::<EventMismatch>() {
        anyhow!("{error}\n  record them with the same -e")
    } else {
        error
    }
}

fn load_folder(folder: &Path, filter: &FilterOptions) -> Result<Profile> {
    let files = rolling_folder::list(folder, rolling_folder::PROFILE_ENDING)
        .with_context(|| format!("cannot read {}", folder.display()))?;
    let (Some(first), Some(last)) = (files.first(), files.last()) else {
        ensure!(
            !folder.join("data.0").exists(),
            "{0} is a folder from `perf record --threads`, which bpfprof does not read\n  run `perf script -i {0} | bpfprof report -`",
            folder.display()
        );
        bail!(
            "{} is a folder with none of an agent's profiles\n  give a profile, or the agent's --output-dir",
            folder.display()
        );
    };
    let origin = first.start.as_nanosecond();
    let mut range = filter.range(origin as i64, (last.start.as_nanosecond() - origin) as u64);
    if filter.counts_from_end() {
        range.end = i128::MAX;
    }
    let begun =
        |time: i128| files.partition_point(|file| file.start.as_nanosecond() - origin <= time);
    let mut parts = Vec::new();
    for some in
        files[begun(range.start).saturating_sub(1)..begun(range.end).max(1)].chunks(MERGED_AT_ONCE)
    {
        // A file that cannot be read is skipped with a note, because the agent may remove old files
        // meanwhile.
        let skip = |error: &anyhow::Error| {
            log::info!("{}", error.to_string().lines().next().unwrap_or_default())
        };
        let profiles = Vec::from_iter(some.iter().filter_map(|file| {
            load_file(&folder.join(&file.name), ReadOptions::default()).inspect_err(skip).ok()
        }));
        parts.extend((!profiles.is_empty()).then(|| merge_all(profiles)).transpose()?);
    }
    ensure!(
        !parts.is_empty(),
        "no profile in {} can be read for that time\n  it has from {} to {}",
        folder.display(),
        first.start,
        last.start
    );
    let mut profile = merge_all(parts)?;
    if range.end <= 0
        || range.start
            > last.start.as_nanosecond() - origin
                + i128::from(profile.recording.duration_nanoseconds)
    {
        log::info!("{} has profiles from {} to {}", folder.display(), first.start, last.start);
    }
    if filter.has_offsets() {
        // Offsets count from the oldest file, which may not have been read.
        let delay = (profile.recording.start_unix_nanoseconds - origin as i64).max(0);
        profile.rows.iter_mut().for_each(|row| row.slice.start += delay as u64);
        profile.recording.start_unix_nanoseconds -= delay;
    }
    Ok(profile)
}

fn load_file(path: &Path, options: ReadOptions) -> Result<Profile> {
    let profile = read_file(path, options).map_err(|error| {
        let fix = match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
            Some(ErrorKind::PermissionDenied) => {
                "\n  a profile is for its owner alone; use sudo, or chown it"
            }
            Some(ErrorKind::NotFound) => {
                "\n  name a profile, or record one with `sudo bpfprof -d 30`"
            }
            _ if error.to_string().contains('\n') => "",
            _ => "\n  give a whole pprof profile, or lines such as `main;parse 12`",
        };
        anyhow!("cannot read {}: {error:#}{fix}", path.display())
    })?;
    if profile.is_blank() {
        log::info!(
            "{} is empty or has only comments, so it counts as a profile with no samples",
            path.display()
        );
    }
    Ok(profile)
}

fn read_file(path: &Path, ReadOptions { weight, debug_dirs }: ReadOptions) -> Result<Profile> {
    let file = match path == Path::new("-") {
        true => std::io::stdin().as_fd().try_clone_to_owned()?.into(),
        false => File::open(path)?,
    };
    // A `perf.data` file is read piece by piece, so it has no limit on its size.
    let mut magic = [0; 8];
    if file.read_exact_at(&mut magic, 0).is_ok() && magic == perf_data::MAGIC {
        return perf_data::read(&file, weight, debug_dirs);
    }
    let (too_large, mut bytes) = ("it is larger than the limit of 1 GiB", Vec::new());
    ensure!(file.metadata()?.len() <= read::MAX_BYTES, too_large);
    ensure!(
        file.take(read::MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 <= read::MAX_BYTES,
        too_large
    );
    if bytes.starts_with(&perf_data::MAGIC) {
        let mut copy = File::from(memfd_create("perf.data", MemfdFlags::CLOEXEC)?);
        copy.write_all(&std::mem::take(&mut bytes))?;
        return perf_data::read(&copy, weight, debug_dirs);
    }
    read::profile_weighted_by(weight, &bytes, limits::available_memory_bytes())
}
