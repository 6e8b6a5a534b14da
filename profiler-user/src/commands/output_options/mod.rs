//! The options that say how to show a profile, and where.

mod destinations;

use std::borrow::Cow;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use bpfprof_formats::{Drawing, Format, Sort, TableView};
use bpfprof_profile::view::{self, Frames, Group, Interrupts, StackPart, WaitFrames};
use bpfprof_profile::{Descriptor, Profile, Recording, Value};
use regex::Regex;

use super::UsageError;
use super::choices::{self, ValueChoice, one_of};
use super::filter_options::FilterOptions;
use super::label_options;
use crate::ui::note_once;
pub use destinations::DefaultOutput;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "How to show it")]
pub struct OutputOptions {
    /// Write this file (repeatable); its ending picks the format, and - is standard output
    #[arg(short, long = "output", value_name = "FILE")]
    outputs: Vec<PathBuf>,
    /// Use this format whatever the file's ending; without -o, write to standard output
    #[arg(long, value_name = "NAME", value_parser = one_of(choices::formats()))]
    format: Option<Format>,
    /// Write the summary as JSON
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// One tower each for [user], [kernel], [softirq] and [hardirq]
    #[arg(long)]
    split: bool,
    /// Keep only the user frames of each stack
    #[arg(short = 'U', long, conflicts_with = "kernel_only")]
    user_only: bool,
    /// Keep only the kernel frames of each stack
    #[arg(short = 'K', long)]
    kernel_only: bool,
    /// Where to draw the work of interrupts
    #[arg(long, value_name = "HOW", default_value = "split", value_parser = one_of(choices::INTERRUPTS))]
    interrupts: Interrupts,
    /// The root frames
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "container,process", value_parser = choices::GroupParser)]
    group_by: Vec<Group>,
    /// Add the source file and line to each frame
    #[arg(long)]
    lines: bool,
    /// Keep functions without symbols apart, as [FILE+0xSTART]
    #[arg(long)]
    offsets: bool,
    /// Leave out inlined functions
    #[arg(long)]
    no_inline: bool,
    /// Which frames to show in a process that has a language runtime
    #[arg(long, value_name = "WHICH", default_value = "mixed", value_parser = one_of(choices::FRAMES))]
    frames: Frames,
    /// Remove the frames that match, and keep their stacks (repeatable)
    #[arg(long, value_name = "REGEX")]
    hide: Vec<Regex>,
    /// Which sample type to show, of those that were recorded, or any that another tool's profile has [default: cpu; off-cpu with --wakers or an option about waits; allocated for a recording with --alloc]
    #[arg(long, value_name = "WHICH", value_parser = choices::ValueParser)]
    value: Option<ValueChoice>,
    /// What a text or Markdown table lists [default: functions]
    #[arg(long, value_name = "WHAT", value_parser = one_of(choices::VIEWS))]
    view: Option<TableView>,
    /// The order of functions and of a tree's branches [default: self; total for a tree]
    #[arg(long, value_name = "BY", value_parser = one_of(choices::SORTS))]
    sort: Option<Sort>,
    /// How many rows each such table has
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Merge stacks from the leaf
    #[arg(long)]
    reverse: bool,
    /// Draw downwards
    #[arg(long)]
    inverted: bool,
    #[command(flatten)]
    pub filter: FilterOptions,
    /// Show the first .svg or .html output in a browser
    #[arg(long)]
    open: bool,
    /// The picture's title
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,
}

impl OutputOptions {
    /// Returns one of the options that were given and that are only about waits.
    fn option_of_waits(&self) -> Option<&'static str> {
        (self.view == Some(TableView::Waits))
            .then_some("--view waits")
            .or(self.filter.waits.given())
    }

    /// Returns one of the options that were given and that are only about tables.
    fn option_of_tables(&self) -> Option<&'static str> {
        self.view
            .map(|_| "--view")
            .or(self.sort.map(|_| "--sort"))
            .or(self.limit.map(|_| "--limit"))
    }

    fn value(&self) -> Value {
        match self.value {
            Some(ValueChoice::Known(value)) => value,
            None if self.option_of_waits().is_some() => Value::OFF_CPU,
            _ => Value::CPU,
        }
    }

    /// Whether `--value` was given, or has a default other than time on the CPU.
    pub fn has_value(&self) -> bool {
        self.value.is_some()
    }

    /// Returns the sample type that another tool's profile is to be read with as its event.
    pub fn foreign_value(&self) -> Option<&str> {
        if let Some(ValueChoice::Other(name)) = &self.value { Some(name) } else { None }
    }

    /// Returns the options with another default for `--value`.
    pub fn or_value(&self, value: Option<Value>) -> Self {
        let default = value.filter(|_| self.option_of_waits().is_none()).map(ValueChoice::Known);
        Self { value: self.value.clone().or(default), ..self.clone() }
    }

    /// Returns the options with the default for `--value` that suits these profiles.
    pub fn for_profiles<'a>(&self, mut profiles: impl Iterator<Item = &'a Profile>) -> Self {
        self.or_value(
            profiles
                .all(|profile| profile.recording.allocation_probes.is_some())
                .then_some(Value::ALLOCATED),
        )
    }

    pub fn options(&self) -> view::ViewOptions {
        view::ViewOptions {
            split: self.split,
            only: self
                .user_only
                .then_some(StackPart::User)
                .or(self.kernel_only.then_some(StackPart::Kernel)),
            interrupts: self.interrupts,
            group_by: self.group_by.clone(),
            inlined: !self.no_inline,
            lines: self.lines,
            offsets: self.offsets,
            frames: self.frames,
            hidden: self.hide.clone(),
            reverse: self.reverse,
            value: self.value(),
            waits: WaitFrames::WithWaker,
        }
    }

    pub fn check_value(&self, recording: &Recording) -> Result<()> {
        let was_chosen = |name: &&str| match recording.perf_call_graph {
            Some(_) => recording.event_name() == *name,
            None => recording.foreign && recording.event == *name,
        };
        if let Some(name) = self.foreign_value().filter(|name| !was_chosen(name)) {
            let known = Vec::from_iter(Value::all().map(Value::name)).join(", ");
            bail!(UsageError(format!(
                "there is no sample type {name}\n  give --value one of {known}"
            )));
        } else if let Some(missing) = recording.missing_sample_type(self.value()) {
            let Descriptor { title, record_option, .. } = missing.descriptor();
            let value = format!("--value {}", self.value().name());
            bail!(UsageError(format!(
                "{} needs {title}, which a profile lacks\n  record with {record_option}",
                self.option_of_waits().unwrap_or(&value)
            )));
        }
        ensure!(
            recording.can_show(self.value()),
            UsageError(
                "--value wall adds up time, and this event is not time\n  record with -e cpu-clock"
                    .into()
            )
        );
        Ok(())
    }

    pub fn check_profile(&self, profile: &Profile) -> Result<()> {
        self.check_value(&profile.recording)?;
        let mut lines = profile.locations.iter().flat_map(|location| &location.lines);
        if self.lines && !lines.any(|line| line.number > 0) {
            note_once(
                "--lines does nothing, because this profile has no source lines; build with -g, or give --debug-dir",
            );
        }
        self.note_missing_labels(profile);
        if profile.recording.foreign
            && self.grouped_labels().next().is_none()
            && self.group_by != view::ViewOptions::default().group_by
        {
            note_once(
                "--group-by does nothing, because only stacks and labels are read from another tool's profile; perf.data itself has processes and threads",
            );
        }
        self.filter.waits.check_profile(profile, self.view == Some(TableView::Waits))
    }

    fn grouped_labels(&self) -> impl Iterator<Item = &str> {
        self.group_by.iter().filter_map(|group| {
            if let Group::Label(key) = group { Some(key.as_str()) } else { None }
        })
    }

    /// Says which of the labels that the options name no sample has.
    pub fn note_missing_labels(&self, profile: &Profile) {
        label_options::note_missing_keys(
            profile,
            self.grouped_labels().chain(self.filter.labels.keys()),
        );
        self.filter.labels.note_missing_values(profile);
    }

    pub fn drawing<'a>(&'a self, profile: &'a Profile) -> Drawing<'a> {
        self.unfiltered(self.filter.apply(profile, &self.options()))
    }

    /// Returns the drawing without applying any of the filters.
    pub fn unfiltered<'a>(&'a self, profile: Cow<'a, Profile>) -> Drawing<'a> {
        let mut drawing = Drawing::new(profile, self.options(), self.title.as_deref());
        (drawing.inverted, drawing.table, drawing.limit) =
            (self.inverted, self.view.unwrap_or_default(), self.limit);
        drawing.sort = self.sort;
        drawing.runtime_hints = bpfprof_runtimes::hints();
        drawing
    }
}
