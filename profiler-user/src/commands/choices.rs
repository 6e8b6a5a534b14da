//! How the command line spells the choices that the library crates define.

use bpfprof_formats::Format;
use bpfprof_profile::Value;
use bpfprof_profile::view::{Group, Interrupts};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

/// Each choice's word, its value, and its line of help if it needs one.
type Choices<T> = &'static [(&'static str, T, &'static str)];

pub const FORMATS: Choices<Format> = &[
    ("svg", Format::Svg, ""),
    ("html", Format::Html, ""),
    ("folded", Format::Folded, ""),
    ("pprof", Format::Pprof, ""),
    ("speedscope", Format::Speedscope, ""),
    ("firefox", Format::Firefox, ""),
    ("text", Format::Text, ""),
    ("markdown", Format::Markdown, ""),
];

pub const INTERRUPTS: Choices<Interrupts> = &[
    ("split", Interrupts::Split, "Under roots of their own"),
    ("inline", Interrupts::Inline, "On top of the task that they interrupted, as perf draws them"),
    ("hide", Interrupts::Hide, "Left out"),
];

pub const GROUPS: Choices<Group> = &[
    ("pod", Group::Pod, ""),
    ("container", Group::Container, ""),
    ("process", Group::Process, ""),
    ("pid", Group::Pid, ""),
    ("thread", Group::Thread, ""),
    ("cpu", Group::Cpu, ""),
    ("none", Group::None, ""),
];

pub const VALUES: Choices<Value> = &[
    ("cpu", Value::Cpu, "On the CPU"),
    ("off-cpu", Value::OffCpu, "Asleep, or waiting for a CPU"),
    ("wall", Value::Wall, "Both"),
];

pub fn one_of<T: Copy + Send + Sync>(choices: Choices<T>) -> impl TypedValueParser<Value = T> {
    let possible = choices.iter().map(|&(word, _, help)| match help {
        "" => PossibleValue::new(word),
        _ => PossibleValue::new(word).help(help),
    });
    PossibleValuesParser::new(possible).try_map(move |given| {
        let choice = choices.iter().find(|(word, ..)| *word == given);
        choice.map(|(_, value, _)| *value).ok_or("it is none of the choices")
    })
}
