//! `bpfprof annotate`: one function's samples, by instruction and source line.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bpfprof_linux::symbols::offline;
use bpfprof_profile::merge;

use super::debug_dirs::DebugDirs;
use super::input::{advise_on_mismatch, load};
use crate::annotate::{Listing, SourceFiles};
use crate::ui::{self, Verbosity};

#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct Args {
    /// A stored profile, an agent's folder or a perf.data file
    #[arg(default_value = "profile.pb.gz")]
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
        let mut profile = load(path, debug_dirs)?;
        offline::symbolize(&mut profile, debug_dirs)?;
        Listing::of(&profile, &args.function, debug_dirs, bpfprof_runtimes::hints())
            .with_context(|| format!("in {}", path.display()))
    };
    let (after, before) =
        (annotation(&args.profile)?, args.diff.as_deref().map(annotation).transpose()?);
    if let Some(before) = &before {
        merge::check_same_event([before.event(), after.event()]).map_err(advise_on_mismatch)?;
    }
    let sources = &mut SourceFiles::new(&args.source_dirs);
    let text = match (before, after) {
        (None, Listing::MachineCode(only)) => only.text(sources, args.full),
        (None, Listing::Script(only)) => only.text(None, sources, args.full),
        (Some(Listing::MachineCode(before)), Listing::MachineCode(after)) => {
            before.side_by_side(&after, args.full)
        }
        (Some(Listing::Script(before)), Listing::Script(after)) => {
            after.text(Some(&before), sources, args.full)
        }
        (Some(_), _) => {
            bail!("it is a script function in only one of the profiles\n  annotate each by itself")
        }
    };
    ui::print(text).map(drop)
}
