//! The output formats, a file each.
//!
//! To add a format, write a file that exports a [`FormatWriter`], and list it in [`Format`] here.

mod bolt;
mod call_tables;
mod difference;
mod firefox;
pub(crate) mod folded;
mod html;
mod llvm_profile;
pub mod otlp;
pub(crate) mod pprof;
pub mod pyroscope;
mod speedscope;
mod svg;
mod table;
mod text_table;
mod waits;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use bpfprof_profile::feedback::Instructions;
use bpfprof_profile::view::{self, FoldedStacks};
use bpfprof_profile::{Profile, RuntimeHint};

pub use difference::{Difference, both_sides};
pub use table::{Sort, TableView};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Svg,
    Html,
    Folded,
    Pprof,
    Otlp,
    Speedscope,
    Firefox,
    Text,
    Markdown,
    LlvmProfile,
    Bolt,
}

impl Format {
    pub const ALL: [Self; 11] = [
        Self::Svg,
        Self::Html,
        Self::Folded,
        Self::Pprof,
        Self::Otlp,
        Self::Speedscope,
        Self::Firefox,
        Self::Text,
        Self::Markdown,
        Self::LlvmProfile,
        Self::Bolt,
    ];

    pub fn writer(self) -> &'static FormatWriter {
        match self {
            Self::Svg => &svg::WRITER,
            Self::Html => &html::WRITER,
            Self::Folded => &folded::WRITER,
            Self::Pprof => &pprof::WRITER,
            Self::Otlp => &otlp::WRITER,
            Self::Speedscope => &speedscope::WRITER,
            Self::Firefox => &firefox::WRITER,
            Self::Text => &table::TEXT_WRITER,
            Self::Markdown => &table::MARKDOWN_WRITER,
            Self::LlvmProfile => &llvm_profile::WRITER,
            Self::Bolt => &bolt::WRITER,
        }
    }

    /// Returns the format that the ending of a file's name selects.
    pub fn of_file(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        Self::ALL.into_iter().find(|format| name.ends_with(format.writer().ending))
    }

    /// Lists the endings of all formats, for a message.
    pub fn endings() -> String {
        Self::ALL.map(|format| format.writer().ending).join(", ")
    }

    /// Whether only its owner may read a file of this format. Binary profiles are for tools and are
    /// private. Pictures, pages and text are made to be passed on.
    pub fn is_private(self) -> bool {
        self.writer().is_binary
    }

    pub fn write(self, drawing: &Drawing, out: &mut dyn Write) -> Result<()> {
        (self.writer().write)(drawing, out)
    }

    pub fn write_diff(self, diff: &Difference, out: &mut dyn Write) -> Result<()> {
        self.writer().write_diff.context("a comparison has no such format")?(diff, out)
    }
}

type WriteProfile = fn(&Drawing, &mut dyn Write) -> Result<()>;
type WriteDiff = fn(&Difference, &mut dyn Write) -> Result<()>;

/// Everything that the commands know about one output format.
pub struct FormatWriter {
    /// The word that `--format` takes.
    pub name: &'static str,
    /// The end of a file name that selects the format, in lower case.
    pub ending: &'static str,
    pub write: WriteProfile,
    /// Writes the result of `diff`. It is `None` if the format cannot show a comparison.
    pub write_diff: Option<WriteDiff>,
    /// Whether the output is not text, and so must not go to a terminal.
    pub is_binary: bool,
    /// Whether the output is a flame graph that a browser can open.
    pub is_picture: bool,
    /// Whether `--view` and `--limit` choose what the output shows.
    pub is_table: bool,
    /// Whether the output holds source lines and inlined frames whatever the view options say, so
    /// that a recording has to collect them.
    pub keeps_debug_info: bool,
    /// The options that change nothing in this format, whatever a table lists.
    pub ignores: &'static [&'static str],
    /// For a format about one binary, what it needs in [`Drawing::instructions`].
    pub needs_binary: Option<BinaryNeed>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BinaryNeed {
    Symbols,
    Lines,
}

/// The options that change nothing in a format that holds data for another tool, and no view of it.
const IGNORED_BY_DATA: &[&str] = &[
    "--inverted",
    "--title",
    "--reverse",
    "--group-by",
    "--split",
    "--lines",
    "--offsets",
    "--no-inline",
    "--hide",
    "--user-only",
    "--kernel-only",
];

impl FormatWriter {
    /// Describes a text format that shows one profile.
    const fn new(name: &'static str, ending: &'static str, write: WriteProfile) -> Self {
        Self {
            name,
            ending,
            write,
            write_diff: None,
            is_binary: false,
            is_picture: false,
            is_table: false,
            keeps_debug_info: false,
            ignores: &["--inverted"],
            needs_binary: None,
        }
    }
}

/// A profile and how to show it.
pub struct Drawing<'a> {
    pub profile: Cow<'a, Profile>,
    /// The profile before `--focus` and the other filters made `profile` of it. If it is given, a
    /// pprof output stores this one, because a recording is always stored in full.
    pub stored: Option<&'a Profile>,
    pub options: view::ViewOptions,
    pub title: Option<&'a str>,
    /// Whether to draw an icicle graph, with the root at the top.
    pub inverted: bool,
    /// What a table lists, and how many of them.
    pub table: TableView,
    pub limit: Option<usize>,
    pub sort: Option<Sort>,
    /// The width of the terminal that a table goes to.
    pub width: Option<usize>,
    /// Makes the advice in the page's notes specific to each runtime.
    pub runtime_hints: &'a [RuntimeHint],
    /// The sampled instructions and calls of one binary, for the formats that need them.
    pub instructions: Instructions,
    view: OnceCell<FoldedStacks>,
}

impl<'a> Drawing<'a> {
    pub fn new(
        profile: Cow<'a, Profile>,
        options: view::ViewOptions,
        title: Option<&'a str>,
    ) -> Self {
        Self {
            profile,
            stored: None,
            options,
            title,
            inverted: false,
            table: TableView::default(),
            limit: None,
            sort: None,
            width: None,
            runtime_hints: &[],
            instructions: Instructions::default(),
            view: OnceCell::new(),
        }
    }

    pub fn title(&self) -> String {
        let usual = format!("Flame graph of {}", self.profile.recording.target);
        bpfprof_profile::text::printable(self.title.unwrap_or(&usual))
    }

    pub fn unit(&self) -> &str {
        self.profile.recording.unit_of(self.options.value)
    }

    /// Returns the weight of all that is shown, with its unit.
    pub fn describe_total(&self) -> String {
        let value = self.options.value;
        let total = self.profile.recording.format_weight(value, self.view().total());
        if value.is_time() {
            format!("{total} of {} time", value.name())
        } else if self.unit() == "bytes" {
            format!(
                "{total} {}",
                if value.is_of_heap() { value.name() } else { self.profile.recording.event_name() }
            )
        } else {
            format!("{total} {}", self.unit())
        }
    }

    pub fn view(&self) -> &FoldedStacks {
        self.view.get_or_init(|| FoldedStacks::of(&self.profile, &self.options))
    }
}
