//! What a person sees in the terminal. Imports only `os` and `profile`.

pub mod progress;
pub mod summary;
pub mod top;

use std::io::{IsTerminal, Write};

use anyhow::Context;
use bpfprof_profile::text::printable;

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
        let level = match (self.quiet, self.verbose) {
            (true, _) => log::LevelFilter::Off,
            (_, true) => log::LevelFilter::Debug,
            _ => log::LevelFilter::Info,
        };
        log::set_max_level(level);
        let _ = log::set_logger(&Logger);
    }
}

#[derive(Clone, Copy)]
pub enum Style {
    Bold = 1,
    Red = 31,
    Yellow = 33,
}

pub fn can_draw_on(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

pub fn styled(style: Style, text: &str) -> String {
    let coloured = can_draw_on(std::io::stderr())
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if coloured { format!("\x1b[{}m{text}\x1b[0m", style as u8) } else { text.to_owned() }
}

/// To standard output. Returns whether it is still read: a reader that stops early is not a failure.
pub fn print(text: impl AsRef<[u8]>) -> anyhow::Result<bool> {
    let mut out = std::io::stdout();
    match out.write_all(text.as_ref()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write to standard output"),
    }
}

/// After a hang-up the terminal is gone, and that must not stop the files from being written.
pub fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn error(error: &anyhow::Error) {
    let lines: Vec<String> = format!("{error:#}").lines().map(printable).collect();
    say(&format!("{} {}", styled(Style::Red, "error:"), lines.join("\n")));
}

/// `info` is for notices. The libraries' own messages show only under `-v`.
struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let source = record.target().split("::").next().unwrap_or_default();
        let label = match (source, record.level()) {
            ("bpfprof", log::Level::Info) => styled(Style::Yellow, "note:"),
            _ if log::max_level() < log::LevelFilter::Debug => return,
            ("bpfprof", _) => "debug:".to_owned(),
            ("bpfprof_bpf", _) => "bpf:".to_owned(),
            (_, log::Level::Error | log::Level::Warn) => format!("{source}:"),
            _ => return,
        };
        // Takes the place of a progress bar, which is drawn again below it.
        let clear = if can_draw_on(std::io::stderr()) { "\r\x1b[K" } else { "" };
        say(&format!("{clear}{label} {}", printable(&record.args().to_string())));
    }

    fn flush(&self) {}
}
