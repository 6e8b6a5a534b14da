//! `bpfprof record`: samples, then shows the profile as `report` would.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use bpfprof_formats::Format;
use bpfprof_formats::summary::Summary;
use bpfprof_profile::view::{Options, View};
use bpfprof_profile::{Recording, Value};
use rustix::process::{Resource, Rlimit, getrlimit};

use super::live::{self, DEFAULT_HERTZ, Ending, Plan, Sampling, Session};
use super::show::{Fallback, Show};
use super::{Usage, duration};
use crate::capture::{Counter, host};
use crate::os::signals::Finishing;
use crate::target::{self, User};
use crate::ui::progress::Progress;
use crate::ui::{self, Verbosity};
use crate::{jit, worker};

/// A command may be short, and then only it pays for the samples.
const COMMAND_HERTZ: u64 = 997;
const REDRAW_EVERY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(next_help_heading = "What to sample")]
pub struct Args {
    /// How long: 30, 30s, 500ms, 1.5m, 1h [default: until Ctrl-C, or until the command or every --pid has ended]
    #[arg(short, long, value_name = "T", value_parser = duration::positive, allow_hyphen_values = true)]
    duration: Option<Duration>,
    #[command(flatten)]
    sampling: Sampling,
    /// Also record time spent asleep or waiting for a CPU; --value shows it
    #[arg(long)]
    off_cpu: bool,
    /// Also time each interrupt handler exactly, with tracepoints
    #[arg(long)]
    irq_times: bool,
    /// Store the machine code of sampled JIT functions, for annotate
    #[arg(long)]
    keep_code: bool,
    /// Under sudo, run COMMAND as root and not as the user who ran sudo
    #[arg(long, requires = "command")]
    as_root: bool,
    /// Do not set the variables that make COMMAND's runtime write its names
    #[arg(long)]
    no_runtime_env: bool,
    /// Start this and sample it and its children; beside another target, it only sets how long
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    show: Show,
    #[command(flatten)]
    verbosity: Verbosity,
}

impl Args {
    pub fn runs_command(&self) -> bool {
        !self.command.is_empty()
    }
}

/// Returns the exit status.
pub fn run(args: &Args) -> Result<u8> {
    args.verbosity.install_logger();
    let open_files = getrlimit(Resource::Nofile);
    live::block_on(record(args, open_files))
}

/// `open_files` is the limit that we were started with, which a command gets.
async fn record(args: &Args, open_files: Rlimit) -> Result<u8> {
    // Where privilege is missing too, getting it is the fix for a folder that may not be written.
    let outputs = args.show.outputs(Fallback::GraphAndProfile, &[]);
    let mut outputs = outputs.or_else(|error| {
        if error.is::<Usage>() {
            Err(error)
        } else {
            host::check_privileges()?;
            Err(error)
        }
    })?;
    let event = args.sampling.event.unwrap_or(Counter::CLOCK).to_string();
    args.show.check_value(&Recording { event, off_cpu: args.off_cpu, ..Recording::default() })?;
    let target = args.sampling.target(args.command.first())?;
    let mut ending = Ending::new(&target.request)?;
    let hertz = if target.command.is_some() { COMMAND_HERTZ } else { DEFAULT_HERTZ };
    let view = args.show.options();
    let keeps_lines = outputs.formats().any(|it| matches!(it, Format::Pprof | Format::Html));
    let plan = Plan {
        default_hertz: hertz,
        wants_time: args.off_cpu,
        wants_lines: view.lines || view.inlined || keeps_lines,
        irq_times: args.irq_times,
        keep_code: args.keep_code,
        off_cpu: args.off_cpu,
        verbose: args.verbosity.verbose,
    };
    let mut session = Session::open(&args.sampling, &target, &plan)?;
    let notices = session.notices().to_vec();

    session.start();
    ending.start(args.duration);
    let user = User::behind_sudo().filter(|_| !args.as_root);
    // Beside another target, the command is only a timer.
    let is_sampled = args.runs_command() && !target.request.selects_tasks();
    let variables = if is_sampled && !args.no_runtime_env {
        jit::environment(
            |name| std::env::var_os(name),
            |folder| target::can_write(user.as_ref(), folder),
        )
    } else {
        Vec::new()
    };
    if args.runs_command() {
        let launch = || {
            target::launch(
                &args.command,
                &variables,
                user.as_ref(),
                open_files,
                outputs.use_stdout(),
            )
        };
        ending.wait_for(if target.command.is_some() {
            session.marks().sample_child(launch)
        } else {
            launch()
        }?);
    }
    worker::take_short_turns();
    notices.iter().for_each(|notice| log::info!("{}", notice.message));
    // A command has the terminal to itself.
    let progress = Progress::new(args.duration, !args.verbosity.quiet && !args.runs_command());
    loop {
        tokio::select! {
            biased;
            () = ending.arrived() => break,
            () = session.wants_draining() => session.pump(),
            () = tokio::time::sleep(REDRAW_EVERY), if progress.is_shown() => {}
        }
        progress.update(session.samples());
        if ending.targets_are_gone(session.marks()) {
            break;
        }
    }
    let finishing = Finishing::begin();
    progress.finishing();
    let (mut profiles, meter) = session.finish();
    let mut profile = profiles.pop().unwrap_or_default();
    drop(progress);

    profile.recording.runtime_env = variables.iter().map(|(name, _)| (*name).into()).collect();
    let others = profile.recording.overhead.unwrap_or_default();
    profile.recording.overhead = Some(meter.total(others));
    let mut drawing = args.show.drawing(&profile);
    drawing.stored = Some(&profile);
    outputs.write_drawings(|format, out| format.write(&drawing, out));
    let summary = Summary { overhead: Some(meter.total(others)), ..Summary::of(&profile) };
    outputs.write_summary(|| &summary);
    if !args.verbosity.quiet {
        // The rest of the summary is about time on the CPU.
        let on_cpu = (view.value != Value::Cpu)
            .then(|| View::of(&drawing.profile, &Options { value: Value::Cpu, ..view }));
        ui::say(&ui::summary::text(
            &profile,
            &summary,
            on_cpu.as_ref().unwrap_or_else(|| drawing.view()),
            &outputs.written,
            &notices,
        ));
    }
    // From here on, signals are the command's.
    drop(finishing);
    let status = ending.command_status().await;
    // Freeing a large profile piece by piece would only put off our exit.
    std::mem::forget(drawing);
    std::mem::forget(profile);
    outputs.finish().map(|()| status)
}
