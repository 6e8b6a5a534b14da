//! `bpfprof agent`: records without gaps, and hands each interval to a server, a folder or both.

mod delivery;
mod metrics;
mod pusher;
mod server;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bpfprof_formats::pyroscope::MAX_LABEL_BYTES;
use bpfprof_profile::text::count;

use super::live::{self, Ending, Plan, Sampling, Session};
use super::shelf::Shelf;
use super::{duration, size};
use crate::capture::host;
use crate::os::signals::Finishing;
use crate::ui::{self, Verbosity};
use delivery::{Delivery, Places};
use metrics::{Metric, Metrics};
use pusher::Pusher;
use server::Server;

const DEFAULT_HERTZ: u64 = 19;
/// From intervals this long on, a JVM lists its code for each one.
const LONG_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("place").args(["push", "output_dir"]).required(true).multiple(true))]
pub struct Args {
    /// The length of each profile
    #[arg(long, value_name = "T", default_value = "10s", value_parser = interval)]
    interval: Duration,
    /// Stop after this long [default: at a signal, or when every --pid has ended]
    #[arg(short, long, value_name = "T", value_parser = duration::positive)]
    duration: Option<Duration>,
    /// Serve Prometheus metrics at this address, as in 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    /// Keep a rolling window of profiles in this folder, which report reads
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// The most that they may take: 500M, 2G
    #[arg(long, value_name = "SIZE", default_value = "1G", requires = "output_dir", value_parser = size::bytes)]
    max_size: u64,
    /// How long they are kept
    #[arg(long, value_name = "T", default_value = "7d", requires = "output_dir", value_parser = duration::positive)]
    max_age: Duration,
    #[command(flatten)]
    server: server::Options,
    /// Add this label to every series (repeatable)
    #[arg(long = "label", value_name = "K=V", value_parser = label, requires = "push")]
    labels: Vec<(String, String)>,
    /// Where profiles wait for the server [default: under --output-dir, or else /var/lib/bpfprof]
    #[arg(long, value_name = "DIR", requires = "push")]
    spool_dir: Option<PathBuf>,
    /// The most that they may take there
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = size::bytes)]
    spool_size: u64,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    verbosity: Verbosity,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    Some(duration::offset(text)?)
        .filter(|it| it.as_millis() >= 100)
        .ok_or("it must be at least 100ms")
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    let is_name = name.starts_with(|it: char| !it.is_ascii_digit())
        && !name.starts_with("__")
        && name.len() <= 1024
        && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
    is_name
        .then_some(())
        .ok_or("a name has letters, digits and _, and starts with neither a digit nor __")?;
    (1..=MAX_LABEL_BYTES)
        .contains(&value.len())
        .then(|| (name.into(), value.into()))
        .ok_or("a value has 1 to 2,048 bytes")
}

impl Args {
    /// Each server and tenant has its own, so that no profile goes to another than it was meant for.
    fn spool(&self, url: &str) -> Result<Shelf> {
        let usual = || match rustix::process::geteuid().is_root() {
            true => PathBuf::from("/var/lib/bpfprof"),
            false => std::env::home_dir().unwrap_or_default().join(".local/state/bpfprof"),
        };
        let mut whose = flate2::Crc::new();
        whose.update(
            format!(
                "{} {}",
                url.trim_end_matches('/'),
                self.server.tenant.as_deref().unwrap_or("")
            )
            .as_bytes(),
        );
        let folder = self.spool_dir.clone().or(self.output_dir.clone()).unwrap_or_else(usual);
        Shelf::open_spool(&folder, &format!("spool-{:08x}", whose.sum()), self.spool_size)
    }
}

pub fn run(args: &Args) -> Result<()> {
    args.verbosity.install_logger();
    live::block_on(record(args))
}

async fn record(args: &Args) -> Result<()> {
    let server = args
        .server
        .push
        .as_deref()
        .map(|url| Server::new(url, &args.server).map(|it| (url, it)))
        .transpose()?;
    let target = args.sampling.target(None)?;
    let mut ending = Ending::new(&target.request)?;
    // Where privilege is missing too, getting it is the fix for a folder that may not be written.
    host::check(args.sampling.rate(DEFAULT_HERTZ))?;
    let open = |folder| Shelf::open_for_profiles(folder, args.max_size, args.max_age);
    let folder = args.output_dir.as_deref().map(open).transpose()?;
    let spool = server.map(|(url, server)| args.spool(url).map(|it| (server, it))).transpose()?;
    let plan = Plan {
        default_hertz: DEFAULT_HERTZ,
        wants_time: true,
        wants_lines: true,
        verbose: args.verbosity.verbose,
        ..Plan::default()
    };
    let mut session = Session::open(&args.sampling, &target, &plan)?;

    let metrics = Arc::new(Metrics::default());
    if let Some(address) = args.metrics {
        let listener = tokio::net::TcpListener::bind(address).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on {address}; give --metrics another address")
        })?;
        log::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        tokio::spawn(metrics.clone().serve(listener));
    }
    let start = |(server, spool)| Pusher::start(server, spool, metrics.clone());
    let pusher = spool.map(start).transpose()?;
    let delivery = Delivery::start(Places {
        folder,
        pusher,
        labels: args.labels.clone(),
        metrics: metrics.clone(),
    })?;

    session.start();
    ending.start(args.duration);
    log::info!("profiling {} every {} s", target.describe(), args.interval.as_secs_f64());
    let mut cuts = live::every(args.interval, args.interval);
    while !ending.targets_are_gone(session.marks()) {
        tokio::select! {
            biased;
            () = ending.arrived() => break,
            _ = cuts.tick() => session.cut(args.interval >= LONG_INTERVAL),
            () = session.wants_draining() => {}
        }
        session.pump();
        session.take_profiles().into_iter().for_each(|profile| delivery.add(profile));
    }
    let _finishing = Finishing::begin();
    session.finish().0.into_iter().for_each(|profile| delivery.add(profile));
    delivery.finish();
    if !args.verbosity.quiet {
        let dropped = [Metric::DroppedFull, Metric::DroppedRefused, Metric::DroppedUnwritten]
            .map(|it| metrics.get(it));
        let [intervals, pushed, spooled] =
            [Metric::Intervals, Metric::Pushed, Metric::Spooled].map(|it| count(metrics.get(it)));
        ui::say(&format!(
            "Intervals: {intervals} recorded, {pushed} pushed, {spooled} left in the spool, {} dropped",
            count(dropped.iter().sum())
        ));
    }
    Ok(())
}

#[test]
fn labels_are_checked() {
    assert_eq!(label("env=a=b"), Ok(("env".into(), "a=b".into())));
    assert!(["env", "=a", "1a=b", "__name__=x", "a-b=c", "a="].iter().all(|it| label(it).is_err()));
}
