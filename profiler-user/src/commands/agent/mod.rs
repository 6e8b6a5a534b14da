//! `bpfprof agent`: records without gaps, and hands each interval to servers, a folder or both.

mod connection;
mod delivery;
mod exporter;
mod metrics;
mod otlp;
mod pyroscope;
mod spool;
mod store;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bpfprof_formats::pyroscope::MAX_LABEL_BYTES;
use bpfprof_linux::os::signals::ShutdownGuard;
use bpfprof_linux::{preflight, worker};
use bpfprof_profile::SampleType;
use bpfprof_profile::text::count;
use exporter::Exporter;
use metrics::{Metric, Metrics};
use otlp::{Otlp, OtlpOptions};
use pyroscope::{PushOptions, Pyroscope};
use spool::Spool;
use store::{Destinations, StoreThread};

use super::live::{
    self, IntervalSchedule, SamplingOptions, Session, SessionOptions, StopCondition,
};
use super::rolling_folder::RollingFolder;
use super::{UsageError, duration, size};
use crate::ui::{self, Verbosity};

const DEFAULT_HERTZ: u64 = 19;

#[derive(clap::Args)]
pub struct Args {
    /// The length of each profile
    #[arg(long, value_name = "T", default_value = "10s", value_parser = interval)]
    interval: Duration,
    /// Stop after this long [default: at a signal, or when every --pid has ended]
    #[arg(short, long, value_name = "T", value_parser = duration::positive)]
    duration: Option<Duration>,
    /// Also record time spent asleep or waiting for a CPU
    #[arg(long)]
    off_cpu: bool,
    /// Serve Prometheus metrics at this address, as in 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    /// Keep a rolling window of profiles in this folder, which report reads
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// The most disk space that the profiles in that folder may take: 500M, 2G
    #[arg(long, value_name = "SIZE", default_value = "1G", requires = "output_dir", value_parser = size::bytes)]
    max_size: u64,
    /// How long the profiles in that folder are kept
    #[arg(long, value_name = "T", default_value = "7d", requires = "output_dir", value_parser = duration::positive)]
    max_age: Duration,
    #[command(flatten)]
    push: PushOptions,
    #[command(flatten)]
    otlp: OtlpOptions,
    /// Add this label to every series, and this attribute to every resource (repeatable)
    #[arg(help_heading = "Either server", long = "label", value_name = "K=V", value_parser = label)]
    labels: Vec<(String, String)>,
    /// Where profiles wait for the server [default: under --output-dir, or else /var/lib/bpfprof]
    #[arg(help_heading = "Either server", long, value_name = "DIR")]
    spool_dir: Option<PathBuf>,
    /// The most disk space that the waiting profiles may take
    #[arg(help_heading = "Either server", long, value_name = "SIZE", default_value = "256M", value_parser = size::bytes)]
    spool_size: u64,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    verbosity: Verbosity,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    Some(duration::offset(text)?)
        .filter(|length| length.as_millis() >= 100)
        .ok_or("it must be at least 100ms")
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    let is_name = name.starts_with(|first: char| !first.is_ascii_digit())
        && !name.replace('.', "_").starts_with("__")
        && name.len() <= 1024
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_.".contains(letter));
    if !is_name {
        return Err(
            "a name has letters, digits, _ and dots, and starts with neither a digit nor __",
        );
    } else if !(1..=MAX_LABEL_BYTES).contains(&value.len()) {
        return Err("a value has 1 to 2,048 bytes");
    }
    Ok((name.into(), value.into()))
}

impl Args {
    /// Returns an exporter for each server that the options name.
    fn exporters(&self) -> Result<Vec<Box<dyn Exporter>>> {
        let mut exporters: Vec<Box<dyn Exporter>> = Vec::new();
        if let Some(url) = &self.push.push {
            exporters.push(Box::new(Pyroscope::new(url, &self.push, self.labels.clone())?));
        }
        let has_no_place = exporters.is_empty() && self.output_dir.is_none();
        if self.otlp.otlp.is_some() || has_no_place && otlp::has_endpoint_variable() {
            exporters.push(Box::new(Otlp::new(&self.otlp, &self.labels)?));
        } else if has_no_place {
            bail!(UsageError("the profiles have nowhere to go\n  give --otlp URL, --push URL or --output-dir DIR".into()));
        } else if !self.otlp.headers.is_empty() {
            bail!(UsageError("--header is only for OTLP\n  add --otlp URL".into()));
        } else if otlp::has_endpoint_variable() {
            log::info!(
                "nothing is exported to OTEL_EXPORTER_OTLP_ENDPOINT, since another destination was given; add --otlp for both"
            );
        }
        ensure!(
            !exporters.is_empty() || self.labels.is_empty() && self.spool_dir.is_none(),
            UsageError(
                "--label and --spool-dir are only for a server\n  add --otlp URL or --push URL"
                    .into()
            )
        );
        Ok(exporters)
    }

    /// Returns the folder that holds the spools.
    fn spool_parent(&self) -> PathBuf {
        let default = || match rustix::process::geteuid().is_root() {
            true => PathBuf::from("/var/lib/bpfprof"),
            false => std::env::home_dir().unwrap_or_default().join(".local/state/bpfprof"),
        };
        self.spool_dir.clone().or(self.output_dir.clone()).unwrap_or_else(default)
    }
}

pub fn run(args: &Args) -> Result<()> {
    args.verbosity.install_logger();
    live::block_on(record(args))
}

async fn record(args: &Args) -> Result<()> {
    let exporters = args.exporters()?;
    let has_server = !exporters.is_empty();
    let target = args.sampling.resolve_target(None)?;
    let mut stop = StopCondition::new(&target.request)?;
    // If a folder may not be written and privilege is missing too, the advice should be to use sudo.
    preflight::check(args.sampling.rate(DEFAULT_HERTZ)?)?;
    let open = |folder| RollingFolder::open_for_profiles(folder, args.max_size, args.max_age);
    let folder = args.output_dir.as_deref().map(open).transpose()?;
    spool::note_other_spools(&args.spool_parent(), &exporters);
    let open_spool = |exporter: Box<dyn Exporter>| {
        Spool::open_folder(&args.spool_parent(), &*exporter, args.spool_size)
            .map(|folder| (exporter, folder))
    };
    let spool_folders = exporters.into_iter().map(open_spool).collect::<Result<Vec<_>>>()?;
    let options = SessionOptions {
        default_hertz: DEFAULT_HERTZ,
        wants_time: true,
        wants_lines: true,
        wants_service_names: true,
        sample_types: args.off_cpu.then_some(SampleType::OffCpu).into_iter().collect(),
        verbose: args.verbosity.verbose,
        ..SessionOptions::default()
    };
    worker::release_executable_pages();
    let mut session = Session::open(&args.sampling, &target, &options)?;

    let metrics = Arc::new(Metrics::default());
    if let Some(address) = args.metrics {
        let listener = tokio::net::TcpListener::bind(address).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on {address}; give --metrics another address")
        })?;
        log::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        tokio::spawn(metrics.clone().serve(listener));
    }
    let start_spool = |(exporter, folder)| Spool::start(exporter, folder, metrics.clone());
    let spools = spool_folders.into_iter().map(start_spool).collect::<Result<_, _>>()?;
    let store = StoreThread::start(Destinations { folder, spools }, metrics.clone())?;

    session.start(Some(IntervalSchedule::regular(args.interval, false)));
    stop.start(args.duration);
    log::info!("profiling {} every {} s", target.describe(), args.interval.as_secs_f64());
    while let Some(profiles) = session.next_profiles(&mut stop).await {
        profiles.into_iter().for_each(|profile| store.add(profile));
    }
    let _shutdown = ShutdownGuard::begin();
    session.finish().0.into_iter().for_each(|profile| store.add(profile));
    store.finish();
    if !args.verbosity.quiet {
        let dropped = [Metric::DroppedFull, Metric::DroppedRefused, Metric::DroppedUnwritten]
            .map(|metric| metrics.get(metric));
        let [intervals, pushed, spooled] = [Metric::Intervals, Metric::Pushed, Metric::Spooled]
            .map(|metric| count(metrics.get(metric)));
        let sent = match has_server {
            true => format!("{pushed} pushed, {spooled} left in the spool, "),
            false => String::new(),
        };
        let dropped = count(dropped.iter().sum());
        ui::say(&format!("Intervals: {intervals} recorded, {sent}{dropped} dropped"));
    }
    Ok(())
}

#[test]
fn labels_are_checked() {
    assert_eq!(label("env=a=b"), Ok(("env".into(), "a=b".into())));
    assert_eq!(label("host.name=a"), Ok(("host.name".into(), "a".into())));
    assert!(
        ["env", "=a", "1a=b", "__name__=x", "_.name__=x", "a-b=c", "a="]
            .iter()
            .all(|text| label(text).is_err())
    );
}
