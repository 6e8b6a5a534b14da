//! How the command line spells the choices that the library crates define.

use std::ffi::OsStr;

use bpfprof_formats::{Format, Sort, TableView};
use bpfprof_profile::text::printable;
use bpfprof_profile::view::{Frames, Group, Interrupts};
use bpfprof_profile::{Blocked, Value};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Arg, Command};

/// A choice's word on the command line, its value, and its line of help, which may be empty.
type Choice<T> = (&'static str, T, &'static str);

pub fn formats() -> impl Iterator<Item = Choice<Format>> {
    Format::ALL.into_iter().map(|format| (format.writer().name, format, ""))
}

pub fn recording_formats() -> impl Iterator<Item = Choice<Format>> {
    formats().filter(|(_, format, _)| format.writer().needs_binary.is_none())
}

pub fn comparison_formats() -> impl Iterator<Item = Choice<Format>> {
    formats().filter(|(_, format, _)| format.writer().write_diff.is_some())
}

pub const SORTS: [Choice<Sort>; 2] = [("self", Sort::SelfWeight, ""), ("total", Sort::Total, "")];

pub const INTERRUPTS: [Choice<Interrupts>; 3] = [
    ("split", Interrupts::Split, "Under roots of their own"),
    ("inline", Interrupts::Inline, "On top of the task that they interrupted, as perf draws them"),
    ("hide", Interrupts::Hide, "Left out"),
];

pub const FRAMES: [Choice<Frames>; 3] = [
    ("mixed", Frames::Mixed, "Without the runtime's own frames between two script frames"),
    ("all", Frames::All, "Every frame"),
    ("script", Frames::Script, "Script frames alone, so that native time counts as their own"),
];

const GROUP_WORDS: [&str; 8] =
    ["pod", "container", "process", "pid", "thread", "cpu", "label:KEY", "none"];

pub const VIEWS: [Choice<TableView>; 4] = [
    ("functions", TableView::Functions, "Each function's self and total share"),
    ("tree", TableView::Tree, "The call tree, or with --reverse the callers"),
    ("stacks", TableView::Stacks, "The heaviest stacks"),
    ("waits", TableView::Waits, "The places that block and the longest waits, with their wakers"),
];

pub const STATES: [Choice<Blocked>; 4] = [
    ("sleeping", Blocked::Sleeping, "In an ordinary sleep"),
    ("uninterruptible", Blocked::Uninterruptible, "In a sleep that no signal ends, as for a disk"),
    ("runnable", Blocked::Runnable, "Waiting for a CPU, throttled or not"),
    ("throttled", Blocked::Throttled, "Held back by a cgroup's CPU limit"),
];

/// What `--value` was given.
#[derive(Clone)]
pub enum ValueChoice {
    Known(Value),
    /// This may be a sample type of another tool's profile.
    Other(String),
}

#[derive(Clone)]
pub struct ValueParser;

impl TypedValueParser for ValueParser {
    type Value = ValueChoice;

    fn parse_ref(
        &self,
        _: &Command,
        _: Option<&Arg>,
        word: &OsStr,
    ) -> Result<ValueChoice, clap::Error> {
        let is_called = |value: &Value| {
            word == value.name() || value.is_of_heap() && word == value.units().pprof_type
        };
        Ok(Value::all().find(is_called).map_or_else(
            || ValueChoice::Other(printable(&word.to_string_lossy())),
            ValueChoice::Known,
        ))
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(
            Value::all().map(|value| PossibleValue::new(value.name()).help(value.help())),
        ))
    }
}

#[derive(Clone)]
pub struct GroupParser;

impl TypedValueParser for GroupParser {
    type Value = Group;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        word: &OsStr,
    ) -> Result<Group, clap::Error> {
        let key = word.to_str().and_then(|word| word.strip_prefix("label:"));
        if let Some(key) = key.filter(|key| !key.is_empty()) {
            return Ok(if key == "cpu" { Group::Cpu } else { Group::Label(key.into()) });
        }
        let word = PossibleValuesParser::new(GROUP_WORDS).parse_ref(command, arg, word)?;
        Ok(Group::FIXED.into_iter().find(|group| group.word() == word).unwrap_or(Group::None))
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(GROUP_WORDS.into_iter().map(PossibleValue::new)))
    }
}

pub fn one_of<T: Copy + Send + Sync + 'static>(
    choices: impl IntoIterator<Item = Choice<T>>,
) -> impl TypedValueParser<Value = T> {
    let choices = Vec::from_iter(choices);
    let possible = choices.iter().map(|&(word, _, help)| match help {
        "" => PossibleValue::new(word),
        _ => PossibleValue::new(word).help(help),
    });
    PossibleValuesParser::new(possible).try_map(move |given| {
        let choice = choices.iter().find(|(word, ..)| *word == given);
        choice.map(|(_, value, _)| *value).ok_or("it is none of the choices")
    })
}
