//! Terminal output: log messages, errors, the progress bar, the summary and `top`. This folder
//! formats what it is given, and never starts or controls a recording.

pub mod activity;
pub mod progress;
pub mod summary;
pub mod top;

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::sync::Mutex;

use anyhow::Context;
use bpfprof_profile::text::printable;

/// Setting this variable to `debug` prints userspace's debug messages. Unlike `-v`, it does not load
/// the BPF program that logs, so the end-to-end tests use it to observe the default program.
const LOG_VARIABLE: &str = "BPFPROF_LOG";

#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[command(next_help_heading = "Messages")]
pub struct Verbosity {
    /// Print only errors
    #[arg(short, long)]
    pub quiet: bool,
    /// Also print details, and the BPF program's log
    #[arg(short, long, conflicts_with = "quiet")]
    pub verbose: bool,
}

impl Verbosity {
    pub fn install_logger(self) {
        let wants_debug = std::env::var_os(LOG_VARIABLE).is_some_and(|level| level == "debug");
        let level = match (self.quiet, self.verbose || wants_debug) {
            (true, _) => log::LevelFilter::Off,
            (_, true) => log::LevelFilter::Debug,
            _ => log::LevelFilter::Info,
        };
        log::set_max_level(level);
        // This fails only if a logger is already installed, and that one is the same.
        let _ = log::set_logger(&Logger);
    }
}

/// A text style, whose value is its ANSI SGR code.
#[derive(Clone, Copy)]
pub enum Style {
    Bold = 1,
    Red = 31,
    Yellow = 33,
}

/// Returns whether `stream` is a terminal that understands escape sequences.
pub fn can_draw_on(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Styles `text` for standard error, unless that is not a terminal or `NO_COLOR` is set.
pub fn styled(style: Style, text: &str) -> String {
    let coloured = can_draw_on(std::io::stderr())
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if coloured { format!("\x1b[{}m{text}\x1b[0m", style as u8) } else { text.to_owned() }
}

/// Writes `text` to standard output. Returns `false` if the reader has closed the pipe, as `head`
/// does, which is not an error.
pub fn print(text: impl AsRef<[u8]>) -> anyhow::Result<bool> {
    let mut out = std::io::stdout();
    match out.write_all(text.as_ref()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write to standard output"),
    }
}

/// Whether standard output and standard error go to the same terminal, pipe or file.
pub fn streams_are_joined() -> bool {
    let streams = [rustix::fs::fstat(std::io::stdout()), rustix::fs::fstat(std::io::stderr())];
    matches!(streams, [Ok(out), Ok(error)] if (out.st_dev, out.st_ino) == (error.st_dev, error.st_ino))
}

/// Writes a line to standard error.
pub fn say(text: &str) {
    // The write fails once the terminal has hung up, and the output files must still be written.
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Prints a note, unless it has been printed before, as for another of the profiles of a comparison.
pub fn note_once(text: &str) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if PRINTED.lock().is_ok_and(|mut printed| printed.insert(text.into())) {
        log::info!("{text}");
    }
}

pub fn warn(text: &str) {
    say(&format!("{} {}", styled(Style::Red, "warning:"), printable(text)));
}

pub fn error(error: &anyhow::Error) {
    let lines: Vec<String> = format!("{error:#}").lines().map(printable).collect();
    say(&format!("{} {}", styled(Style::Red, "error:"), lines.join("\n")));
}

/// Prints bpfprof's `info` records as notes. Its other records, the BPF program's log, and warnings
/// from dependencies are printed only at the debug level.
struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let source = match record.target().split("::").next().unwrap_or_default() {
            library if library.starts_with("bpfprof_") && library != "bpfprof_bpf" => "bpfprof",
            source => source,
        };
        let label = match (source, record.level()) {
            ("bpfprof", log::Level::Info) => styled(Style::Yellow, "note:"),
            _ if log::max_level() < log::LevelFilter::Debug => return,
            ("bpfprof", _) => "debug:".to_owned(),
            ("bpfprof_bpf", _) => "bpf:".to_owned(),
            (_, log::Level::Error | log::Level::Warn) => format!("{source}:"),
            _ => return,
        };
        // The message overwrites the progress bar, which is then redrawn on the next line.
        let clear = if can_draw_on(std::io::stderr()) { "\r\x1b[K" } else { "" };
        say(&format!("{clear}{label} {}", printable(record.args().to_string().trim_end())));
    }

    fn flush(&self) {}
}
