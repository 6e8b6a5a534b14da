//! Sends requests in their order. Each is on disk until the server has it, so none is lost to an
//! outage or to our own end.

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::metrics::{Metric, Metrics};
use super::server::{Failure, Server};
use crate::commands::shelf::Shelf;
use crate::os::limits::Limit;
use crate::os::{signals, threads};

const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const LONGEST_ASKED_WAIT: Duration = Duration::from_secs(600);

pub struct Pusher {
    spool: Mutex<Shelf>,
    changed: Condvar,
    metrics: Arc<Metrics>,
}

impl Pusher {
    /// Starts with what an earlier agent left.
    pub fn start(server: Server, spool: Shelf, metrics: Arc<Metrics>) -> Result<Arc<Self>, Limit> {
        let pusher = Arc::new(Self { spool: Mutex::new(spool), changed: Condvar::new(), metrics });
        pusher.change(|_| ());
        let sender = pusher.clone();
        let send = move || threads::survive_panic(|| sender.send_for_ever(&server));
        threads::spawn("push", send).or(Err(Limit::Processes))?;
        Ok(pusher)
    }

    fn lock(&self) -> MutexGuard<'_, Shelf> {
        self.spool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Shelf) -> T) -> T {
        let mut spool = self.lock();
        let result = change(&mut spool);
        let dropped = spool.trim();
        if dropped > 0 && self.metrics.add(Metric::DroppedFull, dropped) == 0 {
            log::info!(
                "the spool is at its limit, so the oldest profiles are dropped; raise --spool-size"
            );
        }
        self.metrics.set(Metric::Spooled, spool.items.len() as u64);
        self.metrics.set(Metric::SpooledBytes, spool.bytes());
        self.changed.notify_all();
        result
    }

    pub fn add(&self, start_unix_nanoseconds: i64, request: &[u8]) -> Result<()> {
        self.change(|spool| spool.add(start_unix_nanoseconds, request))
    }

    pub fn wait_until_sent(&self, at_most: Duration) {
        let start = Instant::now();
        while start.elapsed() < at_most && !signals::is_hurried() {
            let spool = self.lock();
            if spool.items.is_empty() {
                break;
            }
            drop(self.changed.wait_timeout(spool, signals::LOOK_EVERY));
        }
    }

    fn send_for_ever(&self, server: &Server) {
        let (mut wait, mut refusals) = (FIRST_WAIT, BTreeSet::new());
        while let Ok((name, body)) = self
            .changed
            .wait_while(self.lock(), |spool| spool.items.is_empty())
            .map(|spool| (spool.items[0].name.clone(), spool.read(&spool.items[0])))
        {
            let outcome = match body.map(|body| server.send(&body)) {
                Ok(Ok(())) => {
                    if std::mem::replace(&mut wait, FIRST_WAIT) != FIRST_WAIT {
                        log::info!("the server takes profiles again");
                    }
                    Metric::Pushed
                }
                Ok(Err(Failure::Passing(why, asked))) => {
                    self.metrics.add(Metric::Retries, 1);
                    if wait == FIRST_WAIT {
                        log::info!(
                            "cannot push: {why}; profiles are kept and sent later; if this lasts, check --push and its http or https"
                        );
                    }
                    // So that a fleet does not come back all at once.
                    let spread = 0.75
                        + f64::from(jiff::Timestamp::now().subsec_nanosecond() % 1000) / 4000.0;
                    std::thread::sleep(
                        wait.mul_f64(spread).max(asked.unwrap_or_default().min(LONGEST_ASKED_WAIT)),
                    );
                    wait = (2 * wait).min(LONGEST_WAIT);
                    continue;
                }
                Ok(Err(Failure::Permanent(status, why))) => {
                    if refusals.insert(status) {
                        log::info!(
                            "the server refused a profile: {why}; those that it refuses are dropped, so check --push, --tenant and the secret"
                        );
                    }
                    Metric::DroppedRefused
                }
                // The file is good, and can be read once others have been closed.
                Err(error) if Limit::behind(&error).is_some() => {
                    std::thread::sleep(FIRST_WAIT);
                    continue;
                }
                Err(_) => Metric::DroppedUnwritten,
            };
            self.metrics.add(outcome, 1);
            self.change(|spool| spool.remove(&name));
        }
    }
}
