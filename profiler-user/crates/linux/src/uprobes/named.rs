//! Finds the files that the user has named: that of `-e uprobe:FILE:SYMBOL`, and those that a command is going to map.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use bpfprof_binary::probes::{FunctionError, MAX_SITES};
use bpfprof_profile::text::{nearest, printable};
use rustc_hash::FxHashSet;

use super::SampledCommand;
use super::finder::{Finder, ProbedFile, identity};
use crate::capture::NamedFunction;
use crate::files::HeldFile;
use crate::os::files::{RootDir, open_as_user, reopen_regular};
use crate::os::{capabilities, launch};

/// What the target's processes have now.
#[derive(Default)]
pub(crate) struct RunningTarget {
    pub files: Vec<Arc<HeldFile>>,
    /// Their roots. This is empty if an absolute path is to be taken in our own.
    pub roots: Vec<Arc<RootDir>>,
}

fn open(path: PathBuf) -> Option<Arc<HeldFile>> {
    HeldFile::opened(open_as_user_if_regular(&path)?, path).map(Arc::new)
}

fn open_as_user_if_regular(path: &Path) -> Option<std::fs::File> {
    path.is_file().then(|| open_as_user(path).ok())?
}

/// Returns the command's program, the interpreter of a script, and the libraries that they start with.
pub(super) fn files_of_command(command: SampledCommand, finder: &mut Finder) -> Vec<Arc<HeldFile>> {
    let Some((program, user)) = command else { return Vec::new() };
    let paths =
        launch::program_names(program).into_iter().filter_map(|name| launch::find_program(&name));
    let mut files = Vec::from_iter(paths.filter_map(open));
    for program in files.clone() {
        let libraries = finder
            .interpreter(&program)
            .map(|loader| launch::libraries(&loader, &program.path, user));
        files.extend(
            libraries.into_iter().flatten().flat_map(|path| path.canonicalize()).filter_map(open),
        );
    }
    files
}

/// Whether `name` is a file's name, or that without its version and ending, as `libc` is of `libc.so.6`.
fn is_called(file: &HeldFile, name: &str) -> bool {
    let own = file.path.file_name().unwrap_or_default().to_string_lossy();
    let is_version = |rest: &str| {
        rest.starts_with(['.', '-']) && rest[1..].starts_with(|c: char| c.is_ascii_digit())
    };
    own.strip_prefix(name)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with(".so") || is_version(rest))
}

fn files_called(
    name: &str,
    running: &RunningTarget,
    command: SampledCommand,
    finder: &mut Finder,
) -> Result<Vec<Arc<HeldFile>>> {
    let (path, shown) = (Path::new(name), printable(name));
    let mut files = Vec::new();
    if path.is_absolute() && !running.roots.is_empty() {
        let _user = capabilities::lower();
        let in_root = |root: &Arc<RootDir>| {
            HeldFile::opened(reopen_regular(root.open_path(path).ok()?.as_fd()).ok()?, path.into())
        };
        files.extend(running.roots.iter().filter_map(in_root).map(Arc::new));
    }
    if name.contains('/') {
        // A path such as /proc/PID/root/app is one of ours, whatever the target.
        if files.is_empty()
            && (running.roots.is_empty() || !path.is_absolute() || path.starts_with("/proc"))
        {
            files.extend(open(path.into()));
        }
        return (!files.is_empty()).then_some(files).ok_or_else(|| {
            anyhow!("{shown} is not a file that can be read\n  give a path as the target sees it, or the name of a file that it has mapped")
        });
    }
    let mapped = [running.files.clone(), files_of_command(command, finder)].concat();
    files.extend(mapped.iter().filter(|file| is_called(file, name)).cloned());
    if files.is_empty() {
        files.extend(launch::find_program(path).and_then(open).or_else(|| open(path.into())));
    }
    let names = mapped
        .iter()
        .filter_map(|file| Some(file.path.file_name()?.to_string_lossy().into_owned()));
    match (files.is_empty(), nearest(name, names).join(", ")) {
        (false, _) => Ok(files),
        (true, near) if near.is_empty() => {
            bail!("the target has mapped no file called {shown}\n  give its path")
        }
        (true, near) => bail!(
            "the target has mapped no file called {shown}\n  give its path; the nearest names are {near}"
        ),
    }
}

/// Returns each file of that name that has the function. Fails if none has.
pub(super) fn find(
    function: &NamedFunction,
    running: &RunningTarget,
    command: SampledCommand,
    finder: &mut Finder,
) -> Result<Vec<ProbedFile>> {
    let (mut found, mut error, mut seen) =
        (Vec::new(), FunctionError::Unsupported, FxHashSet::default());
    for file in files_called(&function.file, running, command, finder)?
        .iter()
        .filter(|file| seen.insert(identity(file)))
    {
        match finder.function(file, &function.symbol) {
            Ok(probed) => found.push(probed),
            Err(FunctionError::Unsupported) => {}
            Err(other) => error = other,
        }
    }
    let [file, symbol] = [&function.file, &function.symbol].map(|name| printable(name));
    match error {
        _ if !found.is_empty() => Ok(found),
        FunctionError::NotFound(near) if near.is_empty() => {
            bail!(
                "{file} has no function {symbol}\n  it may be inlined, stripped, or in a library; `nm -C` lists a file's functions"
            )
        }
        FunctionError::NotFound(near) => bail!(
            "{file} has no function {symbol}\n  the nearest are {}",
            printable(&near.join(", "))
        ),
        FunctionError::ChosenAtLoadTime => {
            bail!(
                "{symbol} is an IFUNC, which only chooses the variant that is called\n  name that variant, as a CPU profile shows it"
            )
        }
        FunctionError::TooMany => bail!(
            "{file} has more than {MAX_SITES} functions called {symbol}\n  give the mangled name of one"
        ),
        FunctionError::Unsupported => bail!(
            "{file} is not a 64-bit program or library for this machine\n  for a script, name a function of its interpreter"
        ),
    }
}
