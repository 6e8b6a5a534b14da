//! The tables of small JIT compilers' code, which are inferred from the live process. Such code is added and replaced
//! without any event, so a step that fails in the kernel is deferred, and the page is then read again.

use std::hash::BuildHasher;
use std::num::NonZeroUsize;
use std::time::Instant;

use lru::LruCache;
use profiler_ebpf::abi::{FILE_BITS, PAGE_BYTES};
use rustc_hash::FxBuildHasher;

use super::worker::TableRequest;
use crate::files::Region;

/// The ids of these tables have this bit, and no higher one.
const ID_BIT: u64 = 1 << (FILE_BITS - 2);
/// A larger region belongs to a compiler of whole programs, whose code is walked by frame pointers.
const MAX_REGION_BYTES: u64 = 4 << 20;
/// A function that runs in a page may start this far before it, or end this far after it.
const MARGIN_BYTES: u64 = 64 << 10;
const MAX_PAGES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// After a page has been inferred, it is left alone for this many times as long as that took.
const BACKOFF_FACTOR: u32 = 10;

/// Returns `None` for a region that is not to get tables. A child's copy of a region gets its own.
pub fn tables_id(pid: u32, region: &Region) -> Option<u64> {
    (region.may_hold_jit_code() && region.end - region.start <= MAX_REGION_BYTES)
        .then(|| ID_BIT + FxBuildHasher.hash_one((pid, region.start, region.sequence)) % ID_BIT)
}

pub fn is_tables_id(id: u64) -> bool {
    id / ID_BIT == 1
}

struct GeneratedPage {
    pid: u32,
    /// The hash of the code that the page's table was inferred from.
    hash: u64,
    /// When the page may be read again.
    not_before: Instant,
}

/// The pages that have tables, by their keys.
pub struct GeneratedPages(LruCache<u64, GeneratedPage>);

impl GeneratedPages {
    pub fn new() -> Self {
        Self(LruCache::sparse(MAX_PAGES))
    }

    /// Returns the request for the table of the page that has `address`, unless it has one that is recent.
    pub fn request(
        &mut self,
        key: u64,
        region: &Region,
        address: u64,
        has_table: bool,
    ) -> Option<TableRequest> {
        let known = self.0.get(&key).filter(|_| has_table);
        if known.is_some_and(|page| Instant::now() < page.not_before) {
            return None;
        }
        let page = address - (address - region.start) % PAGE_BYTES;
        let (start, end) = (page.saturating_sub(MARGIN_BYTES), page + PAGE_BYTES + MARGIN_BYTES);
        let (start, end) = (start.max(region.start), end.min(region.end));
        Some(TableRequest::Generated {
            start,
            bytes: end - start,
            page,
            known_hash: known.map(|page| page.hash),
        })
    }

    pub fn note_response(&mut self, pid: u32, key: u64, hash: u64, asked_at: Instant) {
        let not_before = asked_at + asked_at.elapsed() * BACKOFF_FACTOR;
        self.0.put(key, GeneratedPage { pid, hash, not_before });
    }

    /// Forgets the pages of the processes that are gone, and returns their keys.
    pub fn evict(&mut self, is_gone: impl Fn(u32) -> bool) -> Vec<u64> {
        let gone = self.0.iter().filter(|(_, page)| is_gone(page.pid));
        let keys = Vec::from_iter(gone.map(|(key, _)| *key));
        for key in &keys {
            self.0.pop(key);
        }
        keys
    }
}
