//! `bpfprof record`: samples, then shows the profile as `report` would.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use bpfprof_formats::Format;
use bpfprof_formats::summary::Summary;
use bpfprof_linux::capture::SamplingEvent;
use bpfprof_linux::os::launch::launch;
use bpfprof_linux::os::signals::ShutdownGuard;
use bpfprof_linux::os::user::User;
use bpfprof_linux::preflight::RAISED_LIMITS;
use bpfprof_linux::{preflight, worker};
use bpfprof_profile::view::{FoldedStacks, ViewOptions};
use bpfprof_profile::{Recording, Value};
use bpfprof_runtimes::environment;
use rustix::process::{Resource, Rlimit, getrlimit};

use super::choices::{self, one_of};
use super::live::{
    self, DEFAULT_HERTZ, SamplingOptions, Session, SessionOptions, StopCondition, Window,
};
use super::output_options::{DefaultOutput, OutputOptions};
use super::sample_type_options::SampleTypeOptions;
use super::{UsageError, duration};
use crate::ui::progress::Progress;
use crate::ui::{self, Verbosity};

/// The default rate for a command is higher, because a command may be short and nothing else is sampled.
const COMMAND_HERTZ: u64 = 997;
const REDRAW_EVERY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(next_help_heading = "What to sample", mut_arg("format", |arg| arg.value_parser(one_of(choices::recording_formats()))))]
pub struct Args {
    /// How long: 30, 30s, 500ms, 1.5m, 1h [default: until Ctrl-C, or until the command or every --pid has ended]
    #[arg(short, long, value_name = "T", value_parser = duration::positive, allow_hyphen_values = true)]
    duration: Option<Duration>,
    /// Record in bounded memory until any ending, and write only the last T
    #[arg(long, value_name = "T", value_parser = duration::positive, conflicts_with_all = ["alloc", "irq_times"])]
    keep_last: Option<Duration>,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    sample_types: SampleTypeOptions,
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
    output: OutputOptions,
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
    let limits = RAISED_LIMITS.map(|resource| (resource, getrlimit(resource)));
    live::block_on(record(args, &limits))
}

/// `limits` are those that we were started with, which a command gets.
async fn record(args: &Args, limits: &[(Resource, Rlimit)]) -> Result<u8> {
    let output = args.output.or_value(args.sample_types.default_value());
    // If a folder may not be written and privilege is missing too, the advice should be to use sudo.
    let outputs = output.outputs(DefaultOutput::GraphAndProfile, &[]);
    let mut outputs = outputs.or_else(|error| {
        if error.is::<UsageError>() {
            Err(error)
        } else {
            preflight::check_privileges()?;
            Err(error)
        }
    })?;
    // Such a format is made by parsing a binary outside any sandbox.
    ensure!(
        outputs.formats().all(|format| format.writer().needs_binary.is_none()),
        UsageError("a compiler's profile is made from a stored one\n  record to a .pb.gz, and give that output to `bpfprof report`".into())
    );
    let event = args.sampling.event.clone().unwrap_or(SamplingEvent::CLOCK).to_string();
    let sample_types = args.sample_types.sample_types();
    output.check_value(&Recording { event, sample_types, ..Recording::default() })?;
    let target = args.sampling.resolve_target(args.command.first())?;
    let mut stop = StopCondition::new(&target.request)?;
    let hertz = if target.command.is_some() { COMMAND_HERTZ } else { DEFAULT_HERTZ };
    let view = output.options();
    let keeps_lines = outputs.formats().any(|format| format.writer().keeps_debug_info);
    let user = User::from_sudo().filter(|_| !args.as_root);
    let program = args.command.first().filter(|_| target.command.is_some()).map(Path::new);
    let options = SessionOptions {
        default_hertz: hertz,
        wants_time: Value::Wall.sample_types().iter().all(|needed| sample_types.contains(*needed)),
        wants_lines: view.lines || view.inlined || keeps_lines,
        wants_service_names: outputs.formats().any(|format| format == Format::Otlp),
        irq_times: args.irq_times,
        keep_code: args.keep_code,
        sample_types,
        wakers: args.sample_types.wakers,
        allocations: args.sample_types.allocations(&target, args.sampling.event.as_ref())?,
        command: program.map(|program| (program, user.as_ref())),
        verbose: args.verbosity.verbose,
    };
    let mut session = Session::open(&args.sampling, &target, &options)?;
    let notices = session.notices().to_vec();

    if let Some(program) = program {
        session.expect_runtime_of(program);
    }
    let mut window = args.keep_last.map(Window::new);
    session.start(window.as_ref().map(Window::schedule));
    stop.start(args.duration);
    // Beside another target, the command is only a timer.
    let is_sampled = args.runs_command() && !target.request.selects_tasks();
    let variables = if is_sampled && !args.no_runtime_env {
        environment::for_command(session.walks_runtimes(), |name| std::env::var_os(name))
    } else {
        Vec::new()
    };
    if args.runs_command() {
        let uprobes = session.uprobes().filter(|_| program.is_some()).cloned();
        let probe = uprobes.map(|uprobes| move |pid| uprobes.probe_command(pid));
        let start_command = || {
            launch(
                &args.command,
                &variables,
                user.as_ref(),
                limits.to_vec(),
                outputs.use_stdout(),
                probe,
            )
        };
        stop.stop_with(if target.command.is_some() {
            session.pid_filter().sample_child(start_command)
        } else {
            start_command()
        }?);
    }
    worker::use_short_time_slice();
    notices.iter().for_each(|notice| log::info!("{}", notice.message));
    // A command has the terminal to itself.
    let progress = Progress::new(args.duration, !args.verbosity.quiet && !args.runs_command());
    loop {
        tokio::select! {
            biased;
            // A session without intervals returns only when it is time to stop.
            intervals = session.next_profiles(&mut stop) => match intervals.zip(window.as_mut()) {
                Some((intervals, window)) => window.extend(intervals),
                None => break,
            },
            () = tokio::time::sleep(REDRAW_EVERY), if progress.is_shown() => {}
        }
        if progress.is_shown() {
            progress.update(session.samples() + window.as_ref().map_or(0, Window::samples));
        }
    }
    let finishing = ShutdownGuard::begin();
    progress.finishing();
    let (mut profiles, meter) = session.finish();
    let mut profile = match window {
        Some(mut window) => {
            window.extend(profiles);
            window.into_profile()?
        }
        None => profiles.pop().unwrap_or_default(),
    };
    drop(progress);

    profile.recording.runtime_env = variables.iter().map(|(name, _)| (*name).into()).collect();
    let others = profile.recording.overhead.unwrap_or_default();
    profile.recording.overhead = Some(meter.total(others));
    // If the probes have reached their limit, nothing is known of what was retained.
    let shows_value = profile.recording.can_show(view.value);
    if !shows_value {
        outputs.keep_only_profiles();
    }
    output.note_missing_labels(&profile);
    let mut drawing = output.drawing(&profile);
    (drawing.stored, drawing.width) = (Some(&profile), outputs.terminal_width());
    outputs.write_drawings(|format, out| format.write(&drawing, out));
    let summary = Summary {
        overhead: Some(meter.total(others)),
        ..Summary::new(&profile, drawing.runtime_hints)
    };
    outputs.write_summary(|| &summary);
    let overdue_command = stop.overdue_command();
    if overdue_command.is_some() {
        worker::reap_killed_workers();
    }
    if !args.verbosity.quiet {
        // The rest of the summary is about time on the CPU.
        let on_cpu = (view.value != Value::CPU).then(|| {
            FoldedStacks::of(&drawing.profile, &ViewOptions { value: Value::CPU, ..view })
        });
        ui::summary::print(
            &drawing,
            &summary,
            on_cpu.as_ref().unwrap_or_else(|| drawing.view()),
            &outputs.written,
            &notices,
        );
        if let Some(pid) = overdue_command {
            ui::say(&format!(
                "Waiting for the command (pid {pid}), which still runs. Ctrl-C ends it."
            ));
        }
    }
    // From here on, signals are the command's.
    drop(finishing);
    let status = stop.command_status().await;
    // Freeing a large profile piece by piece would only put off our exit.
    std::mem::forget(drawing);
    std::mem::forget(profile);
    outputs.finish()?;
    ensure!(
        shows_value,
        "no graph or table was written, because the probes reached their limit and --value {} needs a record of every free\n  \
        record again with --alloc-limit none, which can slow the target many times over",
        view.value.name()
    );
    Ok(status)
}
