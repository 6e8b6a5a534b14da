//! Decides when to close a held file. A deleted file takes up disk space for as long as we hold it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::file::{HeldFile, MappingSite};

/// An unused file is kept for this long, so that a program which is run again and again is read once.
const KEPT_UNUSED: Duration = Duration::from_secs(20);
/// A new file is the most likely to be deleted, so a file is checked again after a quarter of its
/// age, and at least this often.
const LONGEST_BETWEEN_CHECKS: Duration = Duration::from_secs(20);
/// The age that a file is taken to have if it was mapped before the recording began.
const UNKNOWN_AGE: Duration = Duration::from_secs(8);

/// A file is in use for as long as anything else has its `Arc`.
pub struct CacheEntry {
    pub file: Arc<HeldFile>,
    /// The inode's generation, where a record gave it.
    pub generation: Option<u32>,
    /// Where the file was last known to be mapped. While it still is, our hold costs no disk space.
    pub site: MappingSite,
    /// When the file was first seen, and its age then.
    first_seen: (Instant, Duration),
    last_used: Instant,
    next_check: Instant,
    /// Whether the file had been deleted at the last check.
    pub is_deleted: bool,
}

#[derive(PartialEq)]
pub enum Retention {
    Needed,
    /// Nothing uses the file now, but it may be mapped again.
    Cached,
    /// The file is deleted and in use, and its last known mapping is gone. Nothing reports an unmapping,
    /// so the address spaces that have it may be out of date.
    MaybeUnmapped,
    Expired,
    Deleted,
}

impl CacheEntry {
    pub fn new(file: HeldFile, site: MappingSite, is_new: bool) -> Self {
        let (now, age) = (Instant::now(), if is_new { Duration::ZERO } else { UNKNOWN_AGE });
        Self {
            file: Arc::new(file),
            generation: None,
            site,
            first_seen: (now, age),
            last_used: now,
            next_check: now + age / 4,
            is_deleted: false,
        }
    }

    pub fn use_at(&mut self, site: MappingSite) -> Arc<HeldFile> {
        (self.site, self.last_used) = (site, Instant::now());
        self.file.clone()
    }

    pub fn check(&mut self, now: Instant) -> Retention {
        let is_due = now >= self.next_check;
        if is_due {
            let (seen, age_then) = self.first_seen;
            self.next_check = now + ((now - seen + age_then) / 4).min(LONGEST_BETWEEN_CHECKS);
            self.is_deleted = self.file.is_deleted();
        }
        if Arc::strong_count(&self.file) > 1 {
            self.last_used = now;
            let is_in_doubt = is_due && self.is_deleted && !self.site.exists();
            if is_in_doubt { Retention::MaybeUnmapped } else { Retention::Needed }
        } else if self.is_deleted {
            Retention::Deleted
        } else if now - self.last_used > KEPT_UNUSED {
            Retention::Expired
        } else {
            Retention::Cached
        }
    }
}
