//! `bpfprof top`: the last few seconds, or a stored profile, in the terminal.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bpfprof_formats as formats;
use bpfprof_profile::{Profile, merge};
use ratatui::crossterm::event::Event;
use rustix::process::{Signal, getpid, kill_process};
use tokio::signal::unix::SignalKind;

use super::live::{self, DEFAULT_HERTZ, Ending, Plan, Sampling, Session};
use super::output::Destination;
use super::{duration, input, shelf};
use crate::os::signals::Finishing;
use crate::symbols::later;
use crate::target::{Request, stored};
use crate::ui::top::terminal::{self, Terminal};
use crate::ui::top::{Screen, Wish, plain_tables};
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
    #[command(flatten)]
    sampling: Sampling,
}

impl Args {
    pub fn samples(&self) -> bool {
        self.profile.is_none()
    }
}

/// The running session, and its last intervals.
struct Live {
    session: Session,
    cuts: tokio::time::Interval,
    window: VecDeque<Profile>,
    length: usize,
}

impl Live {
    /// Samples until there is a new profile to show. `None` once the targets have ended.
    async fn next(&mut self, ending: &mut Ending) -> Result<Option<Profile>> {
        while !ending.targets_are_gone(self.session.marks()) {
            tokio::select! {
                biased;
                () = ending.arrived() => break,
                _ = self.cuts.tick() => self.session.cut(false),
                () = self.session.wants_draining() => {}
            }
            self.session.pump();
            let newest = self.session.take_profiles();
            if !newest.is_empty() {
                self.window.extend(newest);
                self.window.drain(..self.window.len().saturating_sub(self.length));
                return merge::merge(self.window.iter().cloned().collect()).map(Some);
            }
        }
        Ok(None)
    }
}

async fn next(live: &mut Option<Live>, ending: &mut Ending) -> Result<Option<Profile>> {
    if let Some(live) = live {
        return live.next(ending).await;
    }
    ending.arrived().await;
    Ok(None)
}

pub fn run(args: &Args) -> Result<()> {
    if !args.samples() {
        // Notices about the file come before the screen is taken over.
        Verbosity::default().install_logger();
    }
    live::block_on(watch(args))
}

async fn watch(args: &Args) -> Result<()> {
    let (mut profile, mut live, request) = (Profile::default(), None, &args.sampling.request);
    let mut ending;
    if let Some(path) = &args.profile {
        profile = input::load(path)?;
        if request.describe().is_some() {
            profile = stored::select(&profile, request)?;
        }
        later::add_names(&mut profile, args.sampling.debug_dirs.checked()?)?;
        ending = Ending::new(&Request::default())?;
    } else {
        let target = args.sampling.target(None)?;
        ending = Ending::new(request)?;
        let plan = Plan { default_hertz: DEFAULT_HERTZ, wants_lines: true, ..Plan::default() };
        let mut session = Session::open(&args.sampling, &target, &plan)?;
        session.start();
        live = Some(Live {
            session,
            cuts: live::every(REFRESH / 2, REFRESH),
            window: VecDeque::new(),
            length: args.window.into(),
        });
    }
    ending.start(args.duration);
    let is_terminal = ui::can_draw_on(std::io::stdout());
    let print = |profile: Profile| ui::print(plain_tables(profile));
    let result = match (is_terminal, &live) {
        (true, _) => interact(Screen::new(profile), &mut live, &mut ending).await,
        (false, None) => print(profile).map(drop),
        (false, Some(_)) => loop {
            let Some(profile) = next(&mut live, &mut ending).await? else { break Ok(()) };
            match print(profile) {
                Ok(true) => {}
                ended => break ended.map(drop),
            }
        },
    };
    // This also leaves the runtimes that were asked as they were found.
    let _finishing = Finishing::begin();
    drop(live.map(|live| live.session.finish()));
    result
}

async fn interact(mut screen: Screen, live: &mut Option<Live>, ending: &mut Ending) -> Result<()> {
    let take =
        || Terminal::take().context("cannot use this terminal; for plain tables, add `| cat`");
    let (mut terminal, mut events) = (take()?, terminal::events()?);
    let mut quit = tokio::signal::unix::signal(SignalKind::quit())?;
    while terminal.draw(&mut screen).is_ok() {
        let wish = tokio::select! {
            profile = next(live, ending) => profile?.map_or(Some(Wish::Quit), |it| { screen.show(it); None }),
            _ = quit.recv() => Some(Wish::Quit),
            // A terminal can go without a signal, and then only drawing tells.
            () = tokio::time::sleep(2 * REFRESH) => None,
            event = events.recv() => match event {
                // Keys that are held down are drawn together.
                Some(Event::Key(key)) => screen.press(key).or_else(|| {
                    let waiting = std::iter::from_fn(|| events.try_recv().ok());
                    waiting.filter_map(|event| event.as_key_event()).find_map(|key| screen.press(key))
                }),
                Some(_) => None,
                None => Some(Wish::Quit),
            },
        };
        match wish {
            None => {}
            Some(Wish::Quit) => break,
            Some(Wish::Save) => {
                screen.message =
                    save(&screen.shown()).unwrap_or_else(|error| format!("cannot save: {error:#}"))
            }
            Some(Wish::Suspend) => {
                drop(terminal);
                let _ = kill_process(getpid(), Signal::TSTP);
                terminal = take()?;
            }
        }
    }
    Ok(())
}

fn save(profile: &Profile) -> Result<String> {
    let name = format!("top-{}.pb.gz", jiff::Timestamp::now().strftime(shelf::NAME));
    Ok(format!("saved {}", Destination::check(name.as_ref())?.store(&formats::stored(profile)?)?))
}
