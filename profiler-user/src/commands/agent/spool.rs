//! Sends an exporter's requests in order. Each stays on disk until the server has it, so none is lost
//! to an outage or to a restart of the agent.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use bpfprof_linux::os::limits::Limit;
use bpfprof_linux::os::{signals, threads};
use bpfprof_profile::Profile;
use bpfprof_profile::text::printable;

use super::delivery::Delivery;
use super::exporter::{Exporter, Refusal, Request, Setback};
use super::metrics::{Metric, Metrics};
use crate::commands::rolling_folder::{self, REQUEST_ENDING, RollingFolder};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

pub struct Spool {
    exporter: Arc<dyn Exporter>,
    folder: Mutex<RollingFolder>,
    /// The file that is being sent.
    current: Mutex<Option<(String, Arc<Delivery>)>>,
    changed: Condvar,
    metrics: Arc<Metrics>,
    /// This spool's part of the files and of the bytes in the metrics.
    counted: [AtomicU64; 2],
}

const FOLDER_PREFIX: &str = "spool-";

fn folder_name(exporter: &dyn Exporter) -> String {
    let mut checksum = flate2::Crc::new();
    checksum.update(exporter.destination().as_bytes());
    format!("{FOLDER_PREFIX}{:08x}", checksum.sum())
}

/// Says where profiles wait that none of these exporters will send, as they do after an address has been corrected.
pub fn note_other_spools(parent: &Path, exporters: &[Box<dyn Exporter>]) {
    let own = Vec::from_iter(exporters.iter().map(|exporter| folder_name(&**exporter)));
    let names = parent
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .flat_map(|entry| entry.file_name().into_string());
    for name in names
        .filter(|name| !own.is_empty() && name.starts_with(FOLDER_PREFIX) && !own.contains(name))
    {
        let waiting =
            rolling_folder::list(&parent.join(&name), REQUEST_ENDING).unwrap_or_default().len();
        if waiting > 0 {
            log::info!(
                "{} holds profiles that wait for another address or tenant; if they are meant for this server, stop the agent and move them to {}",
                printable(&parent.join(name).to_string_lossy()),
                own.join(" or ")
            );
        }
    }
}

impl Spool {
    /// Opens the exporter's own folder within `parent`.
    pub fn open_folder(
        parent: &Path,
        exporter: &dyn Exporter,
        max_bytes: u64,
    ) -> Result<RollingFolder> {
        RollingFolder::open_spool(parent, &folder_name(exporter), max_bytes)
    }

    /// Starts the thread that sends requests, beginning with any that an earlier agent left.
    pub fn start(
        exporter: Box<dyn Exporter>,
        folder: RollingFolder,
        metrics: Arc<Metrics>,
    ) -> Result<Arc<Self>, Limit> {
        let spool = Arc::new(Self {
            exporter: exporter.into(),
            folder: Mutex::new(folder),
            current: Mutex::new(None),
            changed: Condvar::new(),
            metrics,
            counted: Default::default(),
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
        self.metrics.set_part(Metric::Spooled, &self.counted[0], spool.files.len() as u64);
        self.metrics.set_part(Metric::SpooledBytes, &self.counted[1], spool.bytes());
        self.changed.notify_all();
        result
    }

    pub fn add(&self, profile: &Profile) -> Result<()> {
        let Some(request) = self.exporter.encode(profile)? else { return Ok(()) };
        let file = Request::new(request).gzipped;
        self.change(|folder| folder.add(profile.recording.start_unix_nanoseconds, &file))
    }

    pub fn wait_until_sent(&self, deadline: Instant) {
        while Instant::now() < deadline && !signals::is_cancelled() {
            let spool = self.lock();
            if spool.files.is_empty() {
                break;
            }
            drop(self.changed.wait_timeout(spool, signals::POLL_INTERVAL));
        }
        self.save_progress();
    }

    fn current(&self) -> MutexGuard<'_, Option<(String, Arc<Delivery>)>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes what the server has out of the file, so that another run of the agent does not send it again.
    /// Returns whether there was any progress.
    fn save_progress(&self) -> bool {
        let Some((name, delivery)) = &*self.current() else { return false };
        // On a full disk the whole file stays, and this run still knows what is left of it.
        let save = |file: Vec<u8>| self.change(|folder| folder.replace_oldest(name, &file));
        delivery.take_changed_file().map(save).is_some()
    }

    /// Waits for a file, and returns the oldest.
    fn next_delivery(&self) -> (String, Result<Arc<Delivery>>) {
        let current = self.current().clone();
        let folder = self.changed.wait_while(self.lock(), |folder| folder.files.is_empty());
        let folder = folder.unwrap_or_else(PoisonError::into_inner);
        let name = folder.files[0].name.clone();
        if let Some((_, delivery)) = current.filter(|current| current.0 == name) {
            return (name, Ok(delivery));
        }
        let file = folder.read(&folder.files[0]);
        drop(folder);
        let open = || Delivery::of_file(self.exporter.clone(), &file?);
        let delivery = open();
        *self.current() = delivery.as_ref().ok().map(|delivery| (name.clone(), delivery.clone()));
        (name, delivery)
    }

    fn send_for_ever(&self) {
        // There is a backoff from a setback until an interval has gone through.
        let (mut backoff, mut reported) = (None, BTreeSet::new());
        loop {
            let (name, delivery) = self.next_delivery();
            let outcome = match delivery.map(|delivery| delivery.attempt()) {
                Ok(Ok(refusals)) if refusals.is_empty() => {
                    if backoff.take().is_some() {
                        log::info!("the server of {} takes profiles again", self.exporter.option());
                    }
                    Metric::Pushed
                }
                Ok(Ok(refusals)) => {
                    for Refusal { status, cause, advice } in refusals {
                        if reported.insert((status, advice)) {
                            log::info!(
                                "the server refused a profile: {cause}; those that it refuses are dropped, so {advice}"
                            );
                        }
                    }
                    Metric::DroppedRefused
                }
                Ok(Err(setback)) => {
                    backoff = Some(self.back_off(setback, backoff));
                    continue;
                }
                // The file is good, and can be read once others have been closed.
                Err(error) if error.downcast_ref().and_then(Limit::from_error).is_some() => {
                    std::thread::sleep(FIRST_BACKOFF);
                    continue;
                }
                Err(_) => Metric::DroppedUnwritten,
            };
            self.metrics.add(outcome, 1);
            *self.current() = None;
            self.change(|spool| spool.remove(&name));
        }
    }

    /// Sleeps, and returns the backoff that it used.
    fn back_off(
        &self,
        Setback { cause, retry_after, is_answer }: Setback,
        last: Option<Duration>,
    ) -> Duration {
        let backoff = match (self.save_progress(), last) {
            (false, Some(last)) => (2 * last).min(MAX_BACKOFF),
            _ => FIRST_BACKOFF,
        };
        self.metrics.add(Metric::Retries, 1);
        if last.is_none() {
            let advice = if is_answer {
                "see the server's log".into()
            } else {
                self.exporter.how_to_reach()
            };
            log::info!(
                "cannot push: {cause}; profiles are kept and sent later; if this lasts, {advice}"
            );
        }
        // The jitter keeps the agents of a fleet from all retrying at once.
        let jitter = 0.75 + f64::from(jiff::Timestamp::now().subsec_nanosecond() % 1000) / 4000.0;
        let asked = retry_after.unwrap_or_default().min(MAX_RETRY_AFTER);
        std::thread::sleep(backoff.mul_f64(jitter).max(asked));
        backoff
    }
}
