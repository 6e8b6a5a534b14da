//! One file a format, each a `Profile` to or from bytes. Does no I/O and imports only `profile`.

mod folded;
pub mod pprof;
mod svg;
mod table;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::path::Path;

use crate::profile::Profile;
use crate::profile::view::{self, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Svg,
    Folded,
    Pprof,
    Text,
}

const ENDINGS: [(&str, Format); 4] = [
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
    view: OnceCell<View>,
}

impl<'a> Drawing<'a> {
    pub fn new(profile: Cow<'a, Profile>, options: view::Options, title: Option<&'a str>) -> Self {
        Self { profile, stored: None, options, title, inverted: false, view: OnceCell::new() }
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

    pub fn endings() -> String {
        ENDINGS.map(|(ending, _)| ending).join(", ")
    }

    pub fn write(self, drawing: &Drawing) -> anyhow::Result<Vec<u8>> {
        Ok(match self {
            Self::Svg => svg::write(drawing)?.into_bytes(),
            Self::Folded => folded::write(drawing.view()).into_bytes(),
            Self::Pprof => pprof::write(drawing.stored.unwrap_or(&drawing.profile))?,
            Self::Text => table::write(drawing).into_bytes(),
        })
    }
}
