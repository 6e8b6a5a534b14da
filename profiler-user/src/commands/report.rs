//! `bpfprof report`: draws stored profiles again.

use std::path::PathBuf;

use anyhow::Result;
use bpfprof_formats::summary::Summary;
use bpfprof_profile::merge;

use super::debug_dirs::DebugDirs;
use super::input::load_all;
use super::show::{Fallback, Show};
use crate::symbols::later;
use crate::target::{Request, stored};
use crate::ui::Verbosity;

#[derive(clap::Args)]
pub struct Args {
    /// Stored profiles, an agent's folder, any pprof profile, or folded stacks; - is standard input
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
    let mut profile = merge::merge(load_all(&args.profiles, &args.show.narrow)?)?;
    let is_blank = profile.is_blank();
    args.show.check_value(&profile.recording)?;
    if args.request.describe().is_some() {
        profile = stored::select(&profile, &args.request)?;
    }
    later::add_names(&mut profile, args.debug_dirs.checked()?)?;
    let drawing = args.show.drawing(&profile);
    if drawing.profile.rows.is_empty() && !is_blank {
        let why = if profile.recording.foreign {
            "; another tool's profile has no times, processes or containers"
        } else {
            ""
        };
        log::info!("no samples are left to show{why}");
    }
    outputs.write_drawings(|format, out| format.write(&drawing, out));
    outputs.write_summary(|| Summary::new(&drawing.profile, drawing.runtime_hints));
    outputs.finish()
}
