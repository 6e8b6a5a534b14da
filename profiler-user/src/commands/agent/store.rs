//! Encodes and stores finished intervals on a thread of its own, so that sampling never waits for a
//! disk.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bpfprof_formats::summary::Summary;
use bpfprof_linux::os::file_pages::FilePages;
use bpfprof_linux::os::limits::Limit;
use bpfprof_linux::os::threads;
use bpfprof_profile::{Profile, Warning};

use super::metrics::{Metric, Metrics};
use super::spool::Spool;
use crate::commands::rolling_folder::RollingFolder;

/// This many intervals may wait for a disk that has stalled. Later ones are dropped.
const MAX_WAITING: usize = 64;
/// How long the agent waits for the server before it exits. What is left stays in the spool.
const FINAL_SEND_TIMEOUT: Duration = Duration::from_secs(3);
/// These warnings are about options and targets that suit a short recording, and are not shown.
const IRRELEVANT_WARNINGS: [&str; 2] = ["no-samples", "hardirq-not-visible"];

/// Where the intervals go.
pub struct Destinations {
    pub folder: Option<RollingFolder>,
    pub spools: Vec<Arc<Spool>>,
}

pub struct StoreThread {
    profiles: mpsc::SyncSender<Profile>,
    thread: JoinHandle<()>,
    metrics: Arc<Metrics>,
}

impl StoreThread {
    pub fn start(mut destinations: Destinations, metrics: Arc<Metrics>) -> Result<Self, Limit> {
        let ((profiles, queue), own_metrics) =
            (mpsc::sync_channel::<Profile>(MAX_WAITING), metrics.clone());
        let thread = threads::spawn("store", move || {
            let mut shown = BTreeSet::from(IRRELEVANT_WARNINGS.map(String::from));
            let mut file_pages = FilePages::of_executable();
            for profile in queue {
                let warnings =
                    threads::catch_panic(|| destinations.store_and_check(&profile, &metrics));
                metrics.add(Metric::DroppedUnwritten, warnings.is_none().into());
                for warning in warnings
                    .into_iter()
                    .flatten()
                    .filter(|warning| shown.insert(warning.code.clone()))
                {
                    log::info!("{}", warning.message);
                }
                file_pages.release_if_due();
            }
            let deadline = Instant::now() + FINAL_SEND_TIMEOUT;
            destinations.spools.iter().for_each(|spool| spool.wait_until_sent(deadline));
        });
        Ok(Self { profiles, thread: thread.or(Err(Limit::Processes))?, metrics: own_metrics })
    }

    pub fn add(&self, profile: Profile) {
        self.metrics.add(Metric::Intervals, 1);
        self.metrics.add(Metric::Samples, profile.rows.iter().map(|row| row.samples).sum());
        self.metrics.add(Metric::LostSamples, profile.recording.lost_samples);
        self.metrics.add(Metric::DroppedUnwritten, self.profiles.try_send(profile).is_err().into());
    }

    pub fn finish(self) {
        drop(self.profiles);
        // Joining fails only after a panic, which the panic hook has already reported.
        let _ = self.thread.join();
    }
}

impl Destinations {
    /// Stores a profile, and returns the warnings about it.
    fn store_and_check(&mut self, profile: &Profile, metrics: &Metrics) -> Vec<Warning> {
        let mut warnings = Vec::new();
        if let Err(error) = self.store(profile) {
            metrics.add(Metric::DroppedUnwritten, 1);
            warnings.push(Warning::new(
                "disk",
                format!("cannot store a profile: {error:#}; make room"),
            ));
        }
        warnings.extend(Summary::new(profile, bpfprof_runtimes::hints()).warnings);
        warnings
    }

    /// The spools come first, so that whatever is in the folder is sure to be sent.
    fn store(&mut self, profile: &Profile) -> anyhow::Result<()> {
        let mut results = Vec::from_iter(self.spools.iter().map(|spool| spool.add(profile)));
        if let Some(folder) = &mut self.folder {
            let start = profile.recording.start_unix_nanoseconds;
            results
                .push(bpfprof_formats::stored(profile).and_then(|bytes| folder.add(start, &bytes)));
            folder.trim();
        }
        results.into_iter().collect()
    }
}
