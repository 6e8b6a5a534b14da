//! Encodes and stores finished intervals on a thread of its own, so that sampling never waits.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use bpfprof_formats::summary::Summary;
use bpfprof_formats::{self as formats, pyroscope};
use bpfprof_profile::{Profile, Warning};

use super::metrics::{Metric, Metrics};
use super::pusher::Pusher;
use crate::commands::shelf::Shelf;
use crate::os::limits::Limit;
use crate::os::threads;

/// Intervals that may wait for a disk that has stalled.
const MAX_WAITING: usize = 64;
/// How long the end waits for the server. What is left stays in the spool.
const LAST_WAIT: Duration = Duration::from_secs(3);

pub struct Places {
    pub folder: Option<Shelf>,
    pub pusher: Option<Arc<Pusher>>,
    pub labels: Vec<(String, String)>,
    pub metrics: Arc<Metrics>,
}

pub struct Delivery {
    profiles: mpsc::SyncSender<Profile>,
    thread: JoinHandle<()>,
    metrics: Arc<Metrics>,
}

impl Delivery {
    pub fn start(mut places: Places) -> Result<Self, Limit> {
        let ((profiles, queue), metrics) =
            (mpsc::sync_channel::<Profile>(MAX_WAITING), places.metrics.clone());
        let thread = threads::spawn("delivery", move || {
            let mut said = BTreeSet::new();
            for profile in queue {
                let warnings = threads::survive_panic(|| places.deliver(&profile));
                places.metrics.add(Metric::DroppedUnwritten, warnings.is_none().into());
                for warning in
                    warnings.into_iter().flatten().filter(|it| said.insert(it.code.clone()))
                {
                    log::info!("{}", warning.message);
                }
            }
            places.pusher.iter().for_each(|pusher| pusher.wait_until_sent(LAST_WAIT));
        });
        Ok(Self { profiles, thread: thread.or(Err(Limit::Processes))?, metrics })
    }

    pub fn add(&self, profile: Profile) {
        self.metrics.add(Metric::Intervals, 1);
        self.metrics.add(Metric::Samples, profile.rows.iter().map(|row| row.samples).sum());
        self.metrics.add(Metric::LostSamples, profile.recording.lost_samples);
        self.metrics.add(Metric::DroppedUnwritten, self.profiles.try_send(profile).is_err().into());
    }

    pub fn finish(self) {
        drop(self.profiles);
        let _ = self.thread.join();
    }
}

impl Places {
    /// Returns what the user should hear of, unless it has been said.
    fn deliver(&mut self, profile: &Profile) -> Vec<Warning> {
        let mut warnings = Vec::new();
        if let Err(error) = self.store(profile) {
            self.metrics.add(Metric::DroppedUnwritten, 1);
            warnings.push(Warning::new(
                "disk",
                format!("cannot store a profile: {error:#}; make room"),
            ));
        }
        warnings.extend(Summary::of(profile).warnings);
        // These two are about options and targets that suit a short recording.
        warnings.retain(|it| !["no-samples", "hardirq-not-visible"].contains(&it.code.as_str()));
        warnings
    }

    /// The spool comes first, so that whatever is in the folder is sure to be sent.
    fn store(&mut self, profile: &Profile) -> anyhow::Result<()> {
        let start = profile.recording.start_unix_nanoseconds;
        let spool = |pusher: &Arc<Pusher>| {
            pyroscope::request(profile, &self.labels)?.map_or(Ok(()), |it| pusher.add(start, &it))
        };
        let spooled = self.pusher.as_ref().map_or(Ok(()), spool);
        let Some(folder) = &mut self.folder else { return spooled };
        let kept = formats::stored(profile).and_then(|bytes| folder.add(start, &bytes));
        folder.trim();
        spooled.and(kept)
    }
}
