//! Decides when to let go of a file. One that is deleted takes up disk for as long as we hold it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::file::{File, MappedAt};

/// A program that is run again and again is then read once.
const KEPT_UNUSED: Duration = Duration::from_secs(20);
/// A new file is the most likely to be deleted, so a file is checked again after a quarter of its
/// age, and at least this often.
const LONGEST_BETWEEN_CHECKS: Duration = Duration::from_secs(2);

/// A file is in use for as long as anything else has its `Arc`.
pub struct Held {
    pub file: Arc<File>,
    /// The inode's generation, where a record gave it.
    pub generation: Option<u32>,
    /// Where it was last known to be mapped. While it is, holding it costs no disk.
    pub mapped_at: MappedAt,
    /// `None` if it was mapped before we came.
    first_mapped: Option<Instant>,
    last_used: Instant,
    next_check: Instant,
    /// As of the last check.
    pub is_deleted: bool,
}

#[derive(PartialEq)]
pub enum State {
    Needed,
    /// Nothing uses it now, but it may be mapped again.
    Cached,
    /// It is deleted and in use, and its last known mapping is gone. Nothing reports an unmapping,
    /// so what uses it may be out of date.
    MaybeUnmapped,
    Expired,
    Deleted,
}

impl Held {
    pub fn new(file: File, mapped_at: MappedAt, is_new: bool) -> Self {
        let now = Instant::now();
        Self {
            file: Arc::new(file),
            generation: None,
            mapped_at,
            first_mapped: is_new.then_some(now),
            last_used: now,
            next_check: if is_new { now } else { now + LONGEST_BETWEEN_CHECKS },
            is_deleted: false,
        }
    }

    pub fn use_at(&mut self, mapped_at: MappedAt) -> Arc<File> {
        (self.mapped_at, self.last_used) = (mapped_at, Instant::now());
        self.file.clone()
    }

    pub fn check(&mut self, now: Instant) -> State {
        let is_due = now >= self.next_check;
        if is_due {
            let wait = self.first_mapped.map_or(Duration::MAX, |first| (now - first) / 4);
            self.next_check = now + wait.min(LONGEST_BETWEEN_CHECKS);
            self.is_deleted = self.file.is_deleted();
        }
        if Arc::strong_count(&self.file) > 1 {
            self.last_used = now;
            let is_in_doubt = is_due && self.is_deleted && !self.mapped_at.exists();
            if is_in_doubt { State::MaybeUnmapped } else { State::Needed }
        } else if self.is_deleted {
            State::Deleted
        } else if now - self.last_used > KEPT_UNUSED {
            State::Expired
        } else {
            State::Cached
        }
    }
}
