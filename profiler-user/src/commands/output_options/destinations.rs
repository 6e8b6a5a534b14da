//! Decides from the options which formats go to which files, and refuses what cannot be written.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bpfprof_formats::{Format, TableView};
use bpfprof_profile::view::ViewOptions;

use super::OutputOptions;
use crate::commands::UsageError;
use crate::commands::output::{Destination, Outputs};

/// What to write when neither `-o` nor `--format` is given.
pub enum DefaultOutput {
    GraphAndProfile,
    Table,
    /// Write a table to standard output, which is also the format of `-o -`.
    Comparison,
}

impl OutputOptions {
    /// Says which options change none of the outputs. That is no error, because earlier releases accepted them.
    fn note_ignored_options(&self, formats: &[Format], is_comparison: bool) {
        let given = [
            ("--group-by", self.group_by != ViewOptions::default().group_by),
            ("--split", self.split),
            ("--reverse", self.reverse),
            ("--inverted", self.inverted),
            ("--lines", self.lines),
            ("--offsets", self.offsets),
            ("--no-inline", self.no_inline),
            ("--hide", !self.hide.is_empty()),
            ("--user-only", self.user_only),
            ("--kernel-only", self.kernel_only),
            ("--title", self.title.is_some()),
            ("--sort", self.sort.is_some()),
        ];
        let table = self.view.unwrap_or_default();
        for (option, _) in given.into_iter().filter(|(_, is_given)| *is_given) {
            let is_ignored_by = |format: &Format| match format.writer() {
                writer if writer.is_table && table.ignores().contains(&option) => true,
                writer if option == "--sort" => !writer.is_table,
                writer => writer.ignores.contains(&option),
            };
            if !formats.is_empty() && formats.iter().all(is_ignored_by) {
                let is_in_tree = !["--inverted", "--title"].contains(&option) && !is_comparison;
                let elsewhere = match option {
                    "--sort" => "it orders --view functions and tree",
                    _ if is_in_tree => "it changes --view tree, and a .svg",
                    _ => "it changes a .svg",
                };
                log::info!("{option} does nothing for this output; {elsewhere}");
            }
        }
    }

    /// Checks that everything can be written, and writes nothing yet.
    pub fn outputs(&self, fallback: DefaultOutput, inputs: &[PathBuf]) -> Result<Outputs> {
        self.filter.check()?;
        if let Some(option) = self.option_of_waits().filter(|_| !self.value().has_waits()) {
            bail!(UsageError(format!(
                "{option} is about time off the CPU, which --value {} does not show\n  leave out --value",
                self.value().name()
            )));
        }
        let is_comparison = matches!(fallback, DefaultOutput::Comparison);
        ensure!(
            !is_comparison || self.view.unwrap_or_default() == TableView::Functions && self.sort.is_none(),
            UsageError("a comparison lists functions by their change, and not waits, trees or stacks\n  --inclusive compares each with its callees, and --value off-cpu the calls that block".into())
        );
        let table_option = self.option_of_tables();
        let stdout = Path::new("-");
        let unasked = self.outputs.is_empty() && self.format.is_none();
        let keeps_previous = unasked && matches!(fallback, DefaultOutput::GraphAndProfile);
        let wanted: Vec<(&Path, Format)> = if keeps_previous {
            let files = [
                (Path::new("flamegraph.svg"), Format::Svg),
                (Path::new("profile.pb.gz"), Format::Pprof),
            ];
            files.into_iter().chain(table_option.map(|_| (stdout, Format::Text))).collect()
        } else if unasked && self.summary.as_deref() == Some(stdout) {
            Vec::new()
        } else if self.outputs.is_empty() {
            vec![(stdout, self.format.unwrap_or(Format::Text))]
        } else {
            self.outputs
                .iter()
                .map(|path| Ok((&**path, self.format_of(path, &fallback)?)))
                .collect::<Result<_>>()?
        };
        if let Some(option) =
            table_option.filter(|_| !wanted.iter().any(|(_, format)| format.writer().is_table))
        {
            bail!(UsageError(format!(
                "{option} changes only a text or Markdown table\n  add -o -, or an output that ends in .txt or .md"
            )));
        }
        self.note_ignored_options(
            &Vec::from_iter(wanted.iter().map(|(_, format)| *format)),
            is_comparison,
        );
        let prints_binary =
            wanted.iter().any(|(path, format)| *path == stdout && format.writer().is_binary);
        ensure!(
            !(prints_binary && std::io::stdout().is_terminal()),
            UsageError("that format is not text, and standard output is a terminal\n  redirect it, or use -o FILE".into())
        );
        let drawings =
            wanted.into_iter().map(|(path, format)| Ok((Destination::check(path)?, format)));
        let summary = self.summary.as_deref().map(Destination::check).transpose()?;
        let mut outputs =
            Outputs::new(drawings.collect::<Result<_>>()?, summary, keeps_previous, inputs)?;
        ensure!(
            !self.open || outputs.have_one_to_open(),
            UsageError("--open has nothing to open\n  add -o profile.html".into())
        );
        outputs.open = self.open;
        Ok(outputs)
    }

    fn format_of(&self, path: &Path, fallback: &DefaultOutput) -> Result<Format, UsageError> {
        let piped = (path == Path::new("-")).then_some(
            if matches!(fallback, DefaultOutput::Comparison) || self.option_of_tables().is_some() {
                Format::Text
            } else {
                Format::Folded
            },
        );
        self.format.or(piped).or_else(|| Format::of_file(path)).ok_or_else(|| {
            UsageError(format!(
                "the ending of {} names no format\n  end it in one of {}, or add --format",
                path.display(),
                Format::endings()
            ))
        })
    }
}
