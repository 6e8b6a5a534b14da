//! Writes a command's output files, each either completely or not at all.

mod destination;
pub mod folder;
mod interruptible;
mod open;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use bpfprof_formats::Format;
use bpfprof_linux::os::signals;
use bpfprof_profile::text::inert_json;
pub use destination::Destination;
use destination::{FileIdentity, StagedOutput};
use interruptible::InterruptibleWriter;

use super::UsageError;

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
        let inputs: Vec<FileIdentity> =
            inputs.iter().filter_map(|path| FileIdentity::of_file(path)).collect();
        let mut earlier = Vec::new();
        for destination in outputs.destinations() {
            let Some(identity) = destination.identity() else { continue };
            let clash = |what| {
                UsageError(format!("{destination} is {what}\n  give the output another name"))
            };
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

    /// Gives up the outputs that draw one sample type. The previous default graph still becomes `*.old`, so that it does not
    /// pass for the new profile's.
    pub fn keep_only_profiles(&mut self) {
        for (destination, _) in self.drawings.extract_if(.., |(_, format)| *format != Format::Pprof)
        {
            if self.keeps_previous
                && let Err(error) = destination.keep_as_old()
            {
                self.failures.push(format!("cannot rename {destination}: {error}"));
            }
        }
    }

    pub fn use_stdout(&self) -> bool {
        self.destinations().any(Destination::is_stdout)
    }

    pub fn prints_table(&self) -> bool {
        self.drawings
            .iter()
            .any(|(destination, format)| *format == Format::Text && destination.is_stdout())
    }

    pub fn only_prints_table(&self) -> bool {
        self.drawings.len() == 1 && self.prints_table()
    }

    /// Returns the width of the terminal, if every table goes to it.
    pub fn terminal_width(&self) -> Option<usize> {
        let mut tables = self.drawings.iter().filter(|(_, format)| format.writer().is_table);
        let size = rustix::termios::tcgetwinsize(std::io::stdout()).ok()?;
        let is_for_it =
            tables.all(|(destination, _)| destination.is_stdout()) && self.prints_table();
        (is_for_it && size.ws_col > 0).then_some(size.ws_col.into())
    }

    /// Writes every drawing with `draw`. One that fails does not stop the others.
    pub fn write_drawings(&mut self, draw: impl Fn(Format, &mut dyn Write) -> Result<()>) {
        let drawings = std::mem::take(&mut self.drawings);
        let stage = |index: usize| {
            let (destination, format) = &drawings[index];
            destination.stage(format.is_private(), |out| match format {
                Format::Pprof => draw(*format, out),
                _ => draw(*format, &mut InterruptibleWriter(out)),
            })
        };
        // A signal may end bpfprof at any moment, so the profile is written first and the streams,
        // which can block, last.
        let mut order = Vec::from_iter(0..drawings.len());
        order.sort_by_key(|index| {
            (drawings[*index].0.is_stream(), drawings[*index].1 != Format::Pprof)
        });
        let mut outcomes = BTreeMap::new();
        if self.keeps_previous {
            let staged = Vec::from_iter(order.iter().map(|index| (*index, stage(*index))));
            // If one file of the default pair failed, the other must not replace half of the
            // previous pair.
            let is_complete = staged.iter().all(|(_, staged)| staged.is_ok());
            let place = if is_complete {
                StagedOutput::replace_keeping_old
            } else {
                StagedOutput::commit_without_replacing
            };
            outcomes
                .extend(staged.into_iter().map(|(index, staged)| (index, staged.and_then(place))));
        } else {
            outcomes.extend(
                order.iter().map(|index| (*index, stage(*index).and_then(StagedOutput::replace))),
            );
        }
        for ((destination, format), outcome) in drawings.iter().zip(outcomes.into_values()) {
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
            let outcome = destination.stage(false, write).and_then(StagedOutput::replace);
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
            let is_too_large =
                |failure: &String| failure.contains(&format!("(os error {})", libc::EFBIG));
            let fix = match signals::is_cancelled() {
                true => "`bpfprof report` can draw it from a stored profile",
                false if self.failures.iter().all(is_too_large) => "raise `ulimit -f`",
                false => "make room, or name another place with -o",
            };
            bail!("{}\n  {fix}", self.failures.join("\n"));
        }
        Ok(())
    }
}
