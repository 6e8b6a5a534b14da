//! `bpfprof annotate`: one function's samples, by instruction and source line.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bpfprof_formats::summary::DEFAULT_RUNTIME_HINTS as RUNTIME_HINTS; // ALIAS
use bpfprof_profile::merge;

use super::debug_dirs::DebugDirs;
use super::input::load;
use crate::annotate::{Annotation, Sources};
use crate::symbols::later;
use crate::ui::{self, Verbosity};

#[derive(clap::Args)]
pub struct Args {
    /// A stored profile
    profile: PathBuf,
    /// A function's whole name, or a part of only one name
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    function: String,
    /// Align the listing with that of this earlier profile
    #[arg(long, value_name = "BEFORE")]
    diff: Option<PathBuf>,
    /// Show all of a long function, and not only what is near its samples
    #[arg(long)]
    full: bool,
    /// Also look here for source files (repeatable)
    #[arg(long = "source-dir", value_name = "DIR")]
    source_dirs: Vec<PathBuf>,
    #[command(flatten)]
    debug_dirs: DebugDirs,
    #[command(flatten)]
    verbosity: Verbosity,
}

pub fn run(args: &Args) -> Result<()> {
    args.verbosity.install_logger();
    let debug_dirs = args.debug_dirs.checked()?;
    let annotation = |path: &Path| {
        let mut profile = load(path)?;
        later::add_names(&mut profile, debug_dirs)?;
        Annotation::of(&profile, &args.function, debug_dirs, RUNTIME_HINTS)
            .with_context(|| format!("in {}", path.display()))
    };
    let after = annotation(&args.profile)?;
    let text = match args.diff.as_deref().map(annotation).transpose()? {
        None => after.text(&mut Sources::new(&args.source_dirs), args.full),
        Some(before) => {
            merge::check_same_event([&*before.event, &after.event])?;
            before.text_beside(&after, args.full)
        }
    };
    ui::print(text).map(drop)
}
