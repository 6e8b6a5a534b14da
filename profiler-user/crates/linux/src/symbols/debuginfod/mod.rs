//! Fetches debug files from the servers in `DEBUGINFOD_URLS`, into the cache that other tools use.

mod cache;
mod settings;

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use crate::http::Download;
use crate::os::signals;
use cache::{DebuginfodCache, MISS_EXPIRY};
use settings::DebuginfodSettings;

/// A server that has failed is not tried again for this long.
const FAILURE_EXPIRY: Duration = Duration::from_secs(600);
/// Over a long run, downloads may take the elapsed time divided by this.
const TIME_SHARE: u32 = 10;
/// No download is begun with less than this left in the time budget.
const MIN_TIME_TO_BEGIN: Duration = Duration::from_millis(500);
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

pub struct Debuginfod {
    settings: DebuginfodSettings,
    cache: DebuginfodCache,
    budget: DownloadBudget,
    /// When each server last failed, by its index in the list.
    failed: FxHashMap<usize, Instant>,
    /// When each build id was last requested.
    requested: FxHashMap<String, Instant>,
}

/// The time that downloads may take. It refills slowly, so that an agent can symbolize new programs
/// for as long as it runs.
struct DownloadBudget {
    most: Duration,
    left: Duration,
    as_of: Instant,
}

impl DownloadBudget {
    fn left_at(&self, now: Instant) -> Duration {
        self.most.min(self.left + (now - self.as_of) / TIME_SHARE)
    }

    fn spend(&mut self, start: Instant, end: Instant) {
        (self.left, self.as_of) = (self.left_at(start).saturating_sub(end - start), end);
    }
}

pub fn is_configured() -> bool {
    std::env::var("DEBUGINFOD_URLS").is_ok_and(|urls| !urls.trim().is_empty())
}

impl Debuginfod {
    pub fn from_environment() -> Option<Self> {
        let (settings, cache) =
            (DebuginfodSettings::from_environment()?, DebuginfodCache::from_environment()?);
        let budget =
            DownloadBudget { most: settings.time, left: settings.time, as_of: Instant::now() };
        Some(Self {
            settings,
            cache,
            budget,
            failed: FxHashMap::default(),
            requested: FxHashMap::default(),
        })
    }

    pub fn cache(&self) -> &Path {
        &self.cache.0
    }

    /// Downloads the debug file of a build, and returns whether the cache gained it. `name` is for
    /// messages.
    pub fn fetch(&mut self, build_id: &str, name: &str) -> bool {
        self.failed.retain(|_, time| time.elapsed() < FAILURE_EXPIRY);
        self.requested.retain(|_, time| time.elapsed() < MISS_EXPIRY);
        let is_hex = !build_id.is_empty() && build_id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !is_hex || self.requested.contains_key(build_id) || self.cache.has_recent_miss(build_id)
        {
            return false;
        }
        let mut misses = 0;
        for index in 0..self.settings.servers.len() {
            let (start, server) = (Instant::now(), &self.settings.servers[index]);
            let time_left = self.budget.left_at(start);
            if self.failed.contains_key(&index)
                || time_left < MIN_TIME_TO_BEGIN
                || signals::is_cancelled()
            {
                continue;
            }
            let outcome = self.download(server, build_id, name, time_left);
            self.budget.spend(start, Instant::now());
            self.requested.insert(build_id.to_owned(), Instant::now());
            let error = match outcome {
                Ok(true) => return true,
                Ok(false) => {
                    misses += 1;
                    continue;
                }
                Err(error) => error,
            };
            let is_out_of_time = start.elapsed() >= time_left;
            let fix = if is_out_of_time { "; DEBUGINFOD_MAXTIME sets the limit" } else { "" };
            // Only the host is shown, because a URL may hold a password.
            let host = server.rsplit('@').next().unwrap_or_default();
            log::info!(
                "debuginfod: {host} failed on {name}, so it keeps the names that it has: {error:#}{fix}"
            );
            if !error.is::<TooLarge>() && !is_out_of_time {
                self.failed.insert(index, Instant::now());
            }
        }
        if misses == self.settings.servers.len() {
            let _ = self.cache.store(build_id, |_| Ok(()));
        }
        false
    }

    /// Returns `false` if the server does not have the file.
    fn download(&self, server: &str, build_id: &str, name: &str, time: Duration) -> Result<bool> {
        let DebuginfodSettings { ref headers, idle_timeout, max_bytes, .. } = self.settings;
        let url = format!("{server}/buildid/{build_id}/debuginfo").parse()?;
        let download = Download::start(url, headers.clone(), idle_timeout, time)?;
        if download.status == 404 {
            return Ok(false);
        }
        ensure!(download.status == 200, "it answered with status {}", download.status);
        ensure!(download.size.is_none_or(|size| size <= max_bytes), TooLarge(max_bytes));
        log::info!("debuginfod: downloading the debug file of {name}");
        self.cache.store(build_id, |file| {
            let (mut total, mut told) = (0, Instant::now());
            while let Some(part) = download.next_part()? {
                total += part.len() as u64;
                ensure!(total <= max_bytes, TooLarge(max_bytes));
                file.write_all(&part)?;
                if told.elapsed() > PROGRESS_EVERY {
                    told = Instant::now();
                    let of = download
                        .size
                        .map_or(String::new(), |size| format!(" of {} KiB", size >> 10));
                    log::info!("debuginfod: {} KiB{of}", total >> 10);
                }
            }
            Ok(())
        })?;
        Ok(true)
    }
}

#[derive(Debug)]
struct TooLarge(u64);

impl std::fmt::Display for TooLarge {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the file has more than {} bytes; DEBUGINFOD_MAXSIZE sets the limit", self.0)
    }
}

#[test]
fn time_that_was_spent_comes_back() {
    let (start, most) = (Instant::now(), Duration::from_secs(60));
    let mut budget = DownloadBudget { most, left: most, as_of: start };
    budget.spend(start, start + most);
    let left =
        [60, 160, 100_000].map(|at| budget.left_at(start + Duration::from_secs(at)).as_secs());
    assert_eq!(left, [0, 10, 60]);
}
