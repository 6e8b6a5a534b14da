//! The output formats, a file each.

mod difference;
mod firefox;
pub(crate) mod folded;
mod html;
mod pieces;
pub(crate) mod pprof;
pub mod pyroscope;
mod speedscope;
mod svg;
mod table;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::io::Write;
use std::path::Path;

use bpfprof_profile::view::{self, View};
use bpfprof_profile::{Profile, RuntimeHint};

pub use difference::{Difference, both_sides};
use table::Table;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Svg,
    Html,
    Folded,
    Pprof,
    Speedscope,
    Firefox,
    Text,
    Markdown,
}

const ENDINGS: [(&str, Format); 8] = [
    (".html", Format::Html),
    (".speedscope.json", Format::Speedscope),
    (".firefox.json.gz", Format::Firefox),
    (".md", Format::Markdown),
    (".svg", Format::Svg),
    (".folded", Format::Folded),
    (".pb.gz", Format::Pprof),
    (".txt", Format::Text),
];

/// A profile and how to show it.
pub struct Drawing<'a> {
    pub profile: Cow<'a, Profile>,
    /// What to store instead of `profile`: a recording is always stored whole.
    pub stored: Option<&'a Profile>,
    pub options: view::Options,
    pub title: Option<&'a str>,
    /// Draw downwards.
    pub inverted: bool,
    /// Makes the advice in the page's notes specific to each runtime.
    pub runtime_hints: &'a [RuntimeHint],
    view: OnceCell<View>,
}

impl<'a> Drawing<'a> {
    pub fn new(profile: Cow<'a, Profile>, options: view::Options, title: Option<&'a str>) -> Self {
        Self {
            profile,
            stored: None,
            options,
            title,
            inverted: false,
            runtime_hints: &[],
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

    pub fn view(&self) -> &View {
        self.view.get_or_init(|| View::of(&self.profile, &self.options))
    }
}

impl Format {
    pub fn of_file(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        ENDINGS.iter().find(|(ending, _)| name.ends_with(ending)).map(|(_, format)| *format)
    }

    pub fn shows_comparisons(self) -> bool {
        matches!(self, Self::Svg | Self::Html | Self::Text | Self::Markdown)
    }

    pub fn endings() -> String {
        ENDINGS.map(|(ending, _)| ending).join(", ")
    }

    /// Whether it is a profile for tools, which only its owner may read. Pictures and pages are made
    /// to be passed on.
    pub fn is_private(self) -> bool {
        matches!(self, Self::Pprof | Self::Firefox)
    }

    pub fn write(self, drawing: &Drawing, out: &mut dyn Write) -> anyhow::Result<()> {
        let bytes = match self {
            Self::Svg => return svg::write(drawing, out),
            Self::Folded => return Ok(folded::write(drawing.view(), out)?),
            Self::Pprof => pprof::write(drawing.stored.unwrap_or(&drawing.profile))?,
            Self::Html => html::write(drawing, None)?.into_bytes(),
            Self::Speedscope => speedscope::write(drawing)?,
            Self::Firefox => firefox::write(drawing)?,
            Self::Text => Table::of_costs(drawing).text().into_bytes(),
            Self::Markdown => Table::of_costs(drawing).markdown().into_bytes(),
        };
        Ok(out.write_all(&bytes)?)
    }

    pub fn write_difference(self, it: &Difference, out: &mut dyn Write) -> anyhow::Result<()> {
        let table = || Table::of_changes(it.comparison, it.notes.clone());
        let text = match self {
            Self::Text => table().text(),
            Self::Markdown => table().markdown(),
            Self::Svg => return svg::write_difference(it, out),
            Self::Html => html::write(&it.drawing, Some(it))?,
            _ => anyhow::bail!("a comparison has no such format"),
        };
        Ok(out.write_all(text.as_bytes())?)
    }
}
