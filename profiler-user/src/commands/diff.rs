//! `bpfprof diff`: shows what changed between profiles, and whether the change is significant.

use std::borrow::Cow;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bpfprof_formats::{Difference, both_sides};
use bpfprof_linux::symbols::offline;
use bpfprof_profile::compare::{Change, Comparison, Method, ProcessShare};
use bpfprof_profile::demangle::stable_name;
use bpfprof_profile::text::{count, percent, printable};
use bpfprof_profile::{Profile, Value, merge};

use super::UsageError;
use super::choices::{self, one_of};
use super::debug_dirs::DebugDirs;
use super::gate::GateOptions;
use super::input::{ReadOptions, advise_on_mismatch, load_all};
use super::output_options::{DefaultOutput, OutputOptions};
use crate::ui::{self, Verbosity};

/// Without `--fail-above`, the advice on the number of samples aims at showing a change of this
/// size.
const DEFAULT_CHANGE_TO_DETECT: f64 = 0.05;
const MAX_NAMED_PROCESSES: usize = 5;

#[derive(clap::Args)]
#[command(
    group(clap::ArgGroup::new("limits").multiple(true)),
    mut_arg("format", |arg| arg.value_parser(one_of(choices::comparison_formats()))),
    mut_arg("view", |arg| arg.hide(true)),
    mut_arg("sort", |arg| arg.hide(true))
)]
pub struct Args {
    /// The profile from before the change, and the one from after it
    #[arg(num_args = 2, value_names = ["BEFORE", "AFTER"], required_unless_present = "before", conflicts_with_all = ["before", "after"])]
    pair: Vec<PathBuf>,
    /// Several runs from before, so that the noise between runs counts
    #[arg(long, num_args = 1.., value_name = "PROFILE", requires = "after")]
    before: Vec<PathBuf>,
    /// Several runs from after
    #[arg(long, num_args = 1.., value_name = "PROFILE", requires = "before")]
    after: Vec<PathBuf>,
    /// Compare raw cost, for a fixed amount of work, and not each function against the others
    #[arg(long)]
    absolute: bool,
    /// Compare each function with all that it calls, and not its self cost
    #[arg(long)]
    inclusive: bool,
    #[command(flatten)]
    debug_dirs: DebugDirs,
    #[command(flatten)]
    gate: GateOptions,
    #[command(flatten)]
    output: OutputOptions,
    #[command(flatten)]
    verbosity: Verbosity,
}

/// Returns the exit status.
pub fn run(args: &Args) -> Result<u8> {
    args.verbosity.install_logger();
    let (before, after) = if args.pair.is_empty() {
        (&args.before[..], &args.after[..])
    } else {
        args.pair.split_at(1)
    };
    let mut outputs = args.output.outputs(DefaultOutput::Comparison, &[before, after].concat())?;
    ensure!(
        outputs.formats().all(|format| format.writer().write_diff.is_some()),
        UsageError(
            "a comparison cannot be written in that format\n  use text, markdown, svg or html"
                .into()
        )
    );
    let debug_dirs = args.debug_dirs.checked()?;
    let reading = ReadOptions { weight: args.output.foreign_value(), debug_dirs };
    let load = |paths| load_all(paths, &args.output.filter, reading);
    let mut sides = [load(before)?, load(after)?];
    let output = args.output.for_profiles(sides.iter().flatten());
    let options = output.options();
    sides.iter_mut().flatten().try_for_each(|run| prepare(run, &output, debug_dirs))?;
    merge::check_same_event(
        sides.iter().flatten().filter(|run| !run.is_blank()).map(|run| &*run.recording.event),
    )
    .map_err(advise_on_mismatch)?;
    let totals = options.value.is_of_heap().then(|| describe_totals(&sides, options.value));
    let method = Method { absolute: args.absolute, inclusive: args.inclusive };
    let comparison = Comparison::of(&sides[0], &sides[1], &options, method)
        .context("a side has no samples; record for longer, or filter less")?;

    let outcome = args.gate.judge(&comparison);
    let total_warning = args.gate.warn_of_ungated_total(&comparison);
    let one_sided = describe_one_sided(&comparison);
    if !outputs.formats().any(|format| format.writer().is_table) {
        one_sided.iter().for_each(|note| log::info!("{note}"));
    }
    let draws = outputs.formats().any(|format| format.writer().is_picture);
    let both = if draws { both_sides(sides)? } else { Profile::default() };
    let mut drawing = output.unfiltered(Cow::Owned(both));
    (drawing.options.value, drawing.width) = (Value::CPU, outputs.terminal_width());
    let gate_note = outcome.as_ref().map(|outcome| format!("Gate {}.", outcome.line));
    // These two are said after the table in any case, and one reader need not get them twice.
    let has_one_reader = outputs.only_prints_table() && ui::streams_are_joined();
    let ending = [gate_note, total_warning.clone()]
        .map(|note| note.filter(|_| !has_one_reader || args.verbosity.quiet));
    let difference = Difference::new(
        drawing,
        &comparison,
        format!("From {} to {} · widths are the mean of both", names(before), names(after)),
        ending
            .into_iter()
            .chain([one_sided, totals])
            .flatten()
            .chain(notes(args, &comparison))
            .collect(),
    );
    outputs.write_drawings(|format, out| format.write_diff(&difference, out));
    outputs.write_summary(|| &comparison);
    outputs.finish()?;
    if let Some(warning) = total_warning.filter(|_| !args.verbosity.quiet) {
        ui::warn(&warning);
    }
    Ok(outcome.inspect(|outcome| ui::say(&outcome.line)).map_or(0, |outcome| outcome.status))
}

fn describe_one_sided(comparison: &Comparison) -> Option<String> {
    let describe = |(side, processes): (&str, &Vec<ProcessShare>)| {
        let mut names = Vec::from_iter(
            processes
                .iter()
                .take(MAX_NAMED_PROCESSES)
                .map(|process| format!("{} ({})", process.name, percent(process.share))),
        );
        names.extend((processes.len() > MAX_NAMED_PROCESSES).then(|| "more".into()));
        (!names.is_empty()).then(|| format!("Only {side} has {}. ", names.join(", ")))
    };
    let sides = String::from_iter(
        [("before", &comparison.only_before), ("after", &comparison.only_after)]
            .into_iter()
            .filter_map(describe),
    );
    (!sides.is_empty()).then(|| {
        sides + "A change may come from that, and --focus or --ignore compares like with like."
    })
}

/// Says how much one run of each side has of a value of the heap, which has become the runs' event.
fn describe_totals(sides: &[Vec<Profile>; 2], value: Value) -> String {
    let [before, after] = sides.each_ref().map(|runs| {
        let total = runs
            .iter()
            .flat_map(|run| &run.rows)
            .fold(0u64, |sum, row| sum.saturating_add(row.events()));
        runs[0].recording.format_weight(value, total / runs.len() as u64)
    });
    format!("The total of {} is {before} before and {after} after.", value.name())
}

fn names(paths: &[PathBuf]) -> String {
    let first = paths[0].file_name().unwrap_or_default().display();
    if paths.len() > 1 {
        format!("{first} and {} more", paths.len() - 1)
    } else {
        first.to_string()
    }
}

/// Gives a run its names, and leaves it only what is to be compared, as its event.
fn prepare(run: &mut Profile, output: &OutputOptions, debug_dirs: &[PathBuf]) -> Result<()> {
    offline::symbolize(run, debug_dirs)?;
    output.check_profile(run)?;
    run.functions
        .iter_mut()
        .for_each(|function| function.name = stable_name(&function.name).to_owned());
    if let Cow::Owned(filtered) = output.drawing(run).profile {
        *run = filtered;
    }
    run.resample_as_cpu(output.options().value);
    Ok(())
}

fn notes(args: &Args, comparison: &Comparison) -> Vec<String> {
    let (before, after) = (count(comparison.samples_before), count(comparison.samples_after));
    let against =
        if args.absolute { "as raw cost" } else { "against the typical change of the others" };
    let mut notes = vec![
        format!(
            "{before} samples before and {after} after. The total changed by {:+.1}% ({:+.1}% to {:+.1}%).",
            comparison.total_change * 100.0,
            comparison.total_low * 100.0,
            comparison.total_high * 100.0
        ),
        format!(
            "Each function's {} is judged {against}, with 1% false alarms in all.",
            comparison.method.cost()
        ),
    ];
    notes.extend(comparison.sole_reference.as_ref().map(|name| {
        format!("Little but {name} is left to judge the others against, and it may be what changed. --absolute compares raw cost.")
    }));
    notes.extend(
        args.output
            .options()
            .value
            .has_waits()
            .then(|| "Time off the CPU is counted as if the clock had sampled it.".into()),
    );
    notes.extend(comparison.smallest_visible_change.map(|change| {
        format!("These samples could show a change of {} in the steadiest function, and only larger ones in others.", percent(change))
    }));
    let aim = args.gate.fail_above.filter(|limit| *limit > 0.0).unwrap_or(DEFAULT_CHANGE_TO_DETECT);
    notes.extend(comparison.samples_needed(aim).map(|needed| {
        format!("To show {} would take about {} samples a side.", percent(aim), count(needed))
    }));
    let is_unsteady = |function: &&Change| {
        !function.significant
            && function.share_after.max(function.share_before) > 0.05
            && function.change.is_some_and(|function| function.ln_1p().abs() > 0.4)
    };
    notes.extend(comparison.functions.iter().find(is_unsteady).map(|function| {
        format!(
            "{} varies too much to judge. Leave a start-up out with --from, or give several runs.",
            printable(&function.name)
        )
    }));
    if comparison.assumes_independence {
        notes.push("The input has no slices of time, so the intervals assume independent samples and may be too narrow.".into());
    }
    notes
}
