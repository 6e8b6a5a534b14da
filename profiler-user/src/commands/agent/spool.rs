//! Sends an exporter's requests in order. Each stays on disk until the server has it, so none is lost
//! to an outage or to a restart of the agent.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use bpfprof_linux::os::limits::Limit;
use bpfprof_linux::os::{signals, threads};
use bpfprof_profile::Profile;

use super::exporter::{Exporter, SendError};
use super::metrics::{Metric, Metrics};
use crate::commands::rolling_folder::RollingFolder;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

pub struct Spool {
    exporter: Box<dyn Exporter>,
    folder: Mutex<RollingFolder>,
    changed: Condvar,
    metrics: Arc<Metrics>,
}

impl Spool {
    /// Opens the exporter's own folder within `parent`.
    pub fn open_folder(
        parent: &Path,
        exporter: &dyn Exporter,
        max_bytes: u64,
    ) -> Result<RollingFolder> {
        let mut checksum = flate2::Crc::new();
        checksum.update(exporter.destination().as_bytes());
        RollingFolder::open_spool(parent, &format!("spool-{:08x}", checksum.sum()), max_bytes)
    }

    /// Starts the thread that sends requests, beginning with any that an earlier agent left.
    pub fn start(
        exporter: Box<dyn Exporter>,
        folder: RollingFolder,
        metrics: Arc<Metrics>,
    ) -> Result<Arc<Self>, Limit> {
        let spool = Arc::new(Self {
            exporter,
            folder: Mutex::new(folder),
            changed: Condvar::new(),
            metrics,
        });
        spool.change(|_| ());
        let sender = spool.clone();
        let send = move || threads::catch_panic(|| sender.send_for_ever());
        threads::spawn("push", send).or(Err(Limit::Processes))?;
        Ok(spool)
    }

    fn lock(&self) -> MutexGuard<'_, RollingFolder> {
        self.folder.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the folder, keeps it within its limit, and wakes the threads that wait for it.
    fn change<T>(&self, change: impl FnOnce(&mut RollingFolder) -> T) -> T {
        let mut spool = self.lock();
        let result = change(&mut spool);
        let dropped = spool.trim();
        if dropped > 0 && self.metrics.add(Metric::DroppedFull, dropped) == 0 {
            log::info!(
                "the spool is at its limit, so the oldest profiles are dropped; raise --spool-size"
            );
        }
        self.metrics.set(Metric::Spooled, spool.files.len() as u64);
        self.metrics.set(Metric::SpooledBytes, spool.bytes());
        self.changed.notify_all();
        result
    }

    pub fn add(&self, profile: &Profile) -> Result<()> {
        let Some(request) = self.exporter.encode(profile)? else { return Ok(()) };
        self.change(|folder| folder.add(profile.recording.start_unix_nanoseconds, &request))
    }

    pub fn wait_until_sent(&self, at_most: Duration) {
        let start = Instant::now();
        while start.elapsed() < at_most && !signals::is_cancelled() {
            let spool = self.lock();
            if spool.files.is_empty() {
                break;
            }
            drop(self.changed.wait_timeout(spool, signals::POLL_INTERVAL));
        }
    }

    fn send_for_ever(&self) {
        let (mut backoff, mut refusals) = (FIRST_BACKOFF, BTreeSet::new());
        while let Ok((name, body)) = self
            .changed
            .wait_while(self.lock(), |spool| spool.files.is_empty())
            .map(|spool| (spool.files[0].name.clone(), spool.read(&spool.files[0])))
        {
            let outcome = match body.map(|body| self.exporter.send(&body)) {
                Ok(Ok(())) => {
                    if std::mem::replace(&mut backoff, FIRST_BACKOFF) != FIRST_BACKOFF {
                        log::info!("the server takes profiles again");
                    }
                    Metric::Pushed
                }
                Ok(Err(SendError::Transient { cause, retry_after })) => {
                    self.metrics.add(Metric::Retries, 1);
                    if backoff == FIRST_BACKOFF {
                        log::info!(
                            "cannot push: {cause}; profiles are kept and sent later; if this lasts, check --push and its http or https"
                        );
                    }
                    // The jitter keeps the agents of a fleet from all retrying at once.
                    let jitter = 0.75
                        + f64::from(jiff::Timestamp::now().subsec_nanosecond() % 1000) / 4000.0;
                    std::thread::sleep(
                        backoff
                            .mul_f64(jitter)
                            .max(retry_after.unwrap_or_default().min(MAX_RETRY_AFTER)),
                    );
                    backoff = (2 * backoff).min(MAX_BACKOFF);
                    continue;
                }
                Ok(Err(SendError::Refused { status, cause })) => {
                    if refusals.insert(status) {
                        log::info!(
                            "the server refused a profile: {cause}; those that it refuses are dropped, so check --push, --tenant and the secret"
                        );
                    }
                    Metric::DroppedRefused
                }
                // The file is good, and can be read once others have been closed.
                Err(error) if Limit::from_error(&error).is_some() => {
                    std::thread::sleep(FIRST_BACKOFF);
                    continue;
                }
                Err(_) => Metric::DroppedUnwritten,
            };
            self.metrics.add(outcome, 1);
            self.change(|spool| spool.remove(&name));
        }
    }
}
