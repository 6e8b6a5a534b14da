//! `bpfprof top`: the last few seconds, or a stored profile, in the terminal.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bpfprof_formats as formats;
use bpfprof_linux::filter::{TargetRequest, stored};
use bpfprof_linux::os::signals::ShutdownGuard;
use bpfprof_linux::symbols::offline;
use bpfprof_profile::{Profile, SampleType, Value, merge};
use ratatui::crossterm::event::Event;
use rustix::process::{Signal, getpid, kill_process};
use tokio::signal::unix::SignalKind;

use super::live::{
    self, DEFAULT_HERTZ, IntervalSchedule, SamplingOptions, Session, SessionOptions, StopCondition,
};
use super::output::Destination;
use super::wait_options::WaitOptions;
use super::{UsageError, duration, input, rolling_folder};
use crate::ui::top::terminal::{self, Terminal};
use crate::ui::top::{Screen, ScreenAction, plain_tables};
use crate::ui::{self, Verbosity};

const REFRESH: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Browse this stored profile, or an agent's folder, instead of sampling
    profile: Option<PathBuf>,
    /// How many of the last seconds to show
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..=600))]
    window: u16,
    /// Stop after this long
    #[arg(short, long, value_name = "T", value_parser = duration::positive)]
    duration: Option<Duration>,
    /// Also record time asleep or waiting for a CPU, and show that first; the key w switches
    #[arg(long)]
    off_cpu: bool,
    #[command(flatten)]
    waits: WaitOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
}

impl Args {
    pub fn samples(&self) -> bool {
        self.profile.is_none()
    }
}

/// The running session, and its last intervals.
struct LiveView {
    session: Session,
    window: VecDeque<Profile>,
    window_length: usize,
    waits: WaitOptions,
}

fn with_waits(profile: Profile, waits: &WaitOptions) -> Profile {
    if waits.given().is_none() {
        profile
    } else {
        merge::keep(&profile, |row| waits.allows(&profile, row))
    }
}

/// Samples until there is a new profile to show. Returns `None` when it is time to stop.
async fn next(live: &mut Option<LiveView>, stop: &mut StopCondition) -> Result<Option<Profile>> {
    let Some(LiveView { session, window, window_length, waits }) = live else {
        stop.reached().await;
        return Ok(None);
    };
    let Some(newest) = session.next_profiles(stop).await else { return Ok(None) };
    window.extend(newest.into_iter().map(|profile| with_waits(profile, waits)));
    window.drain(..window.len().saturating_sub(*window_length));
    let mut merged = live::merge_intervals(window.iter().cloned().collect())?;
    merged.recording.warnings.extend(session.warning_of_busy_children());
    Ok(Some(merged))
}

pub fn run(args: &Args) -> Result<()> {
    if !args.samples() {
        // Notices about the file come before the screen is taken over.
        Verbosity::default().install_logger();
    }
    live::block_on(watch(args))
}

async fn watch(args: &Args) -> Result<()> {
    let (mut profile, mut live, request) =
        (Profile::default(), None, &args.sampling.target.request());
    let shows_waits = args.off_cpu || args.waits.given().is_some();
    let value = if shows_waits { Value::OFF_CPU } else { Value::CPU };
    args.waits.check()?;
    let mut stop;
    if let Some(path) = &args.profile {
        let debug_dirs = args.sampling.debug_dirs.checked()?;
        profile = input::load(path, debug_dirs)?;
        ensure!(
            profile.recording.can_show(value),
            UsageError("this profile has no time off the CPU\n  record with --off-cpu".into())
        );
        args.waits.check_profile(&profile, false)?;
        profile = with_waits(profile, &args.waits);
        if request.describe().is_some() {
            profile = stored::select(&profile, request)?;
        }
        offline::symbolize(&mut profile, debug_dirs)?;
        stop = StopCondition::new(&TargetRequest::default())?;
    } else {
        let target = args.sampling.resolve_target(None)?;
        stop = StopCondition::new(request)?;
        let options = SessionOptions {
            default_hertz: DEFAULT_HERTZ,
            wants_lines: true,
            sample_types: shows_waits.then_some(SampleType::OffCpu).into_iter().collect(),
            ..SessionOptions::default()
        };
        let mut session = Session::open(&args.sampling, &target, &options)?;
        session.start(Some(IntervalSchedule {
            first: REFRESH / 2,
            length: REFRESH,
            refresh_jit_symbols: false,
            measures_throttling: true,
        }));
        live = Some(LiveView {
            session,
            window: VecDeque::new(),
            window_length: args.window.into(),
            waits: args.waits.clone(),
        });
    }
    stop.start(args.duration);
    let is_terminal = ui::can_draw_on(std::io::stdout());
    let print = |profile: Profile| ui::print(plain_tables(profile, value));
    let result = match (is_terminal, &live) {
        (true, _) => interact(Screen::new(profile, value), &mut live, &mut stop).await,
        (false, None) => print(profile).map(drop),
        (false, Some(_)) => loop {
            let Some(profile) = next(&mut live, &mut stop).await? else { break Ok(()) };
            match print(profile) {
                Ok(true) => {}
                ended => break ended.map(drop),
            }
        },
    };
    // Finishing the session also detaches from the runtimes that were attached to.
    let _shutdown = ShutdownGuard::begin();
    drop(live.map(|live| live.session.finish()));
    result
}

async fn interact(
    mut screen: Screen,
    live: &mut Option<LiveView>,
    stop: &mut StopCondition,
) -> Result<()> {
    let take =
        || Terminal::take().context("cannot use this terminal; for plain tables, add `| cat`");
    let (mut terminal, mut events) = (take()?, terminal::events()?);
    let mut quit = tokio::signal::unix::signal(SignalKind::quit())?;
    while terminal.draw(&mut screen).is_ok() {
        let action = tokio::select! {
            profile = next(live, stop) => profile?.map_or(Some(ScreenAction::Quit), |profile| { screen.show(profile); None }),
            _ = quit.recv() => Some(ScreenAction::Quit),
            // A terminal can go without a signal, and then only drawing tells.
            () = tokio::time::sleep(2 * REFRESH) => None,
            event = events.recv() => match event {
                // Keys that are held down are drawn together.
                Some(Event::Key(key)) => screen.press(key).or_else(|| {
                    // An error only means that no more keys are waiting.
                    let waiting = std::iter::from_fn(|| events.try_recv().ok());
                    waiting.filter_map(|event| event.as_key_event()).find_map(|key| screen.press(key))
                }),
                Some(_) => None,
                None => Some(ScreenAction::Quit),
            },
        };
        match action {
            None => {}
            Some(ScreenAction::Quit) => break,
            Some(ScreenAction::Save) => {
                screen.message =
                    save(&screen.shown()).unwrap_or_else(|error| format!("cannot save: {error:#}"))
            }
            Some(ScreenAction::Suspend) => {
                drop(terminal);
                // A process may always signal itself.
                let _ = kill_process(getpid(), Signal::TSTP);
                terminal = take()?;
            }
        }
    }
    Ok(())
}

fn save(profile: &Profile) -> Result<String> {
    let name =
        format!("top-{}.pb.gz", jiff::Timestamp::now().strftime(rolling_folder::TIME_FORMAT));
    Ok(format!("saved {}", Destination::check(name.as_ref())?.store(&formats::stored(profile)?)?))
}
