//! `bpfprof report`: draws stored profiles again.

use std::cell::LazyCell;
use std::path::PathBuf;

use anyhow::Result;
use bpfprof_formats::summary::{Summary, most_important};
use bpfprof_linux::filter::stored;
use bpfprof_linux::symbols::offline;
use bpfprof_profile::Value;

use super::debug_dirs::DebugDirs;
use super::feedback::BinaryOption;
use super::input::{ReadOptions, load_all, merge_all};
use super::output_options::{DefaultOutput, OutputOptions};
use super::target_options::TargetOptions;
use crate::ui::{self, Verbosity};

#[derive(clap::Args)]
pub struct Args {
    /// Stored profiles, an agent's folder, any pprof profile, folded stacks, perf.data, or the text of `perf script`; - is standard input
    #[arg(default_value = "profile.pb.gz", value_name = "PROFILE")]
    profiles: Vec<PathBuf>,
    #[command(flatten)]
    debug_dirs: DebugDirs,
    #[command(flatten)]
    binary: BinaryOption,
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    output: OutputOptions,
    #[command(flatten)]
    verbosity: Verbosity,
}

pub fn run(args: &Args) -> Result<()> {
    args.verbosity.install_logger();
    let mut outputs = args.output.outputs(DefaultOutput::Table, &args.profiles)?;
    let needs = Vec::from_iter(outputs.formats().filter_map(|format| format.writer().needs_binary));
    args.binary.check(&needs)?;
    let debug_dirs = args.debug_dirs.checked()?;
    let reading = ReadOptions { weight: args.output.foreign_value(), debug_dirs };
    let mut profile = merge_all(load_all(&args.profiles, &args.output.filter, reading)?)?;
    let is_blank = profile.is_blank();
    let output = args.output.for_profiles([&profile].into_iter());
    let request = args.target.request();
    if request.describe().is_some() {
        profile = stored::select(&profile, &request)?;
    }
    offline::symbolize(&mut profile, debug_dirs)?;
    output.check_profile(&profile)?;
    let mut drawing = output.drawing(&profile);
    drawing.width = outputs.terminal_width();
    if !needs.is_empty() {
        drawing.instructions = args.binary.instructions(&drawing.profile, &needs, debug_dirs)?;
    }
    if drawing.profile.rows.is_empty() && !is_blank {
        let why = match profile.recording.foreign {
            true => "only stacks are read from another tool's profile, and no times, processes or containers".into(),
            false => format!("the profile is {:.1} s long", profile.end() as f64 / 1e9),
        };
        log::info!("no samples are left to show; {why}");
    } else if profile.rows.iter().any(|row| row.waits.is_some()) {
        let all_are =
            |waits: bool| drawing.profile.rows.iter().all(|row| row.waits.is_some() == waits);
        match drawing.options.value {
            Value::CPU if all_are(true) => log::info!(
                "nothing was sampled on the CPU; --view waits or --value off-cpu shows the waits"
            ),
            Value::CPU if profile.recording.has_wakers && !output.has_value() => log::info!(
                "this is the time on the CPU; --view waits or --value off-cpu shows the waits"
            ),
            Value::OFF_CPU if all_are(false) => {
                log::info!("no waits are left to show; a time without a unit is in seconds")
            }
            _ => {}
        }
    }
    let is_for_reading = outputs.prints_table() && !args.verbosity.quiet;
    outputs.write_drawings(|format, out| format.write(&drawing, out));
    let summary = LazyCell::new(|| Summary::new(&drawing.profile, drawing.runtime_hints));
    outputs.write_summary(|| &*summary);
    if is_for_reading {
        let activity = ui::activity::text(&drawing.profile, drawing.options.value, drawing.width);
        activity.iter().for_each(|lines| ui::say(&format!("\n{lines}")));
        let (first, others) = most_important(&summary.warnings);
        others.iter().for_each(|warning| log::info!("{}", warning.message));
        first.iter().for_each(|warning| ui::warn(&warning.message));
    }
    outputs.finish()
}
