//! Writes a command's results, each whole or not at all.

mod destination;
mod draft;
mod open;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

pub use destination::Destination;
use destination::{Identity, Staged};

use super::Usage;
use crate::formats::Format;
use crate::profile::text::inert_json;

pub struct Outputs {
    drawings: Vec<(Destination, Format)>,
    summary: Option<Destination>,
    /// Whether the files that are replaced are kept as `*.old`.
    keeps_previous: bool,
    /// Whether to show the first picture or page in a browser.
    pub open: bool,
    pub written: Vec<String>,
    failures: Vec<String>,
}

impl Outputs {
    pub fn new(
        drawings: Vec<(Destination, Format)>,
        summary: Option<Destination>,
        keeps_previous: bool,
        inputs: &[PathBuf],
    ) -> Result<Self> {
        let outputs = Self {
            drawings,
            summary,
            keeps_previous,
            open: false,
            written: Vec::new(),
            failures: Vec::new(),
        };
        let inputs: Vec<Identity> =
            inputs.iter().filter_map(|path| Identity::of_file(path)).collect();
        let mut earlier = Vec::new();
        for destination in outputs.destinations() {
            let Some(identity) = destination.identity() else { continue };
            let clash =
                |what| Usage(format!("{destination} is {what}\n  give the output another name"));
            ensure!(!inputs.contains(&identity), clash("both an input and an output"));
            ensure!(!earlier.contains(&identity), clash("named as two outputs"));
            earlier.push(identity);
        }
        Ok(outputs)
    }

    fn destinations(&self) -> impl Iterator<Item = &Destination> {
        self.drawings.iter().map(|(destination, _)| destination).chain(&self.summary)
    }

    fn can_open(destination: &Destination, format: Format) -> bool {
        matches!(format, Format::Svg | Format::Html) && !destination.is_stdout()
    }

    pub fn have_one_to_open(&self) -> bool {
        self.drawings.iter().any(|(destination, format)| Self::can_open(destination, *format))
    }

    pub fn formats(&self) -> impl Iterator<Item = Format> {
        self.drawings.iter().map(|(_, format)| *format)
    }

    pub fn use_stdout(&self) -> bool {
        self.destinations().any(Destination::is_stdout)
    }

    /// One that fails does not stop the others.
    pub fn write_drawings(&mut self, draw: impl Fn(Format, &mut dyn Write) -> Result<()>) {
        let drawings = std::mem::take(&mut self.drawings);
        let staged: Vec<Result<Staged>> = drawings
            .iter()
            .map(|(destination, format)| {
                destination.stage(format.is_private(), |out| draw(*format, out))
            })
            .collect();
        let complete = staged.iter().all(Result::is_ok);
        for ((destination, format), staged) in drawings.iter().zip(staged) {
            let outcome = staged.and_then(|staged| match (self.keeps_previous, complete) {
                (false, _) => staged.replace(),
                (true, true) => staged.replace_keeping_old(),
                // Half of a new pair must not break up the previous pair.
                (true, false) => staged.place_beside(),
            });
            if let Ok(name) = &outcome
                && Self::can_open(destination, *format)
                && std::mem::take(&mut self.open)
            {
                open::in_browser(name);
            }
            self.note(destination, outcome);
        }
    }

    pub fn write_summary<S: serde::Serialize>(&mut self, summary: impl FnOnce() -> S) {
        if let Some(destination) = self.summary.take() {
            let write = |out: &mut dyn Write| {
                let json = inert_json(&serde_json::to_string_pretty(&summary())?);
                Ok(out.write_all((json + "\n").as_bytes())?)
            };
            let outcome = destination.stage(false, write).and_then(Staged::replace);
            self.note(&destination, outcome);
        }
    }

    fn note(&mut self, destination: &Destination, outcome: Result<String>) {
        match outcome {
            Ok(_) if destination.is_stdout() => {}
            Ok(name) => self.written.push(name),
            Err(error) => self.failures.push(format!("cannot write {destination}: {error:#}")),
        }
    }

    pub fn finish(self) -> Result<()> {
        if !self.failures.is_empty() {
            bail!("{}\n  make room, or name another place with -o", self.failures.join("\n"));
        }
        Ok(())
    }
}
