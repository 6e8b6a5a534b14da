//! A cache of the pages that the worker has read for the walks of blocked threads.

use std::num::NonZeroUsize;

use lru::LruCache;
use profiler_ebpf::abi::SNAPSHOT_PAGE_BYTES;

const MAX_PAGES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// One walk may have this many pages read, which is a stack of 8 MiB and as much again of its runtime's records.
const MAX_READS_A_WALK: usize = 4096;

pub struct LivePages {
    /// The pid, and the time of the listing after which the pages were read.
    source: (u32, u64),
    /// A page that cannot be read is empty.
    pages: LruCache<u64, Vec<u8>>,
    reads_left: usize,
}

impl LivePages {
    pub fn new() -> Self {
        Self { source: (0, 0), pages: LruCache::sparse(MAX_PAGES), reads_left: 0 }
    }

    /// What a thread's stack leads to does not change while it is blocked, so the threads of one listing share their pages.
    pub fn begin_walk(&mut self, pid: u32, listed_at: u64) {
        if std::mem::replace(&mut self.source, (pid, listed_at)) != (pid, listed_at) {
            self.pages.clear();
        }
        self.reads_left = MAX_READS_A_WALK;
    }

    pub fn read(
        &mut self,
        mut address: u64,
        mut into: &mut [u8],
        mut read_page: impl FnMut(u64) -> Vec<u8>,
    ) -> Option<()> {
        while !into.is_empty() {
            let (start, offset) =
                (address - address % SNAPSHOT_PAGE_BYTES, (address % SNAPSHOT_PAGE_BYTES) as usize);
            self.reads_left =
                self.reads_left.checked_sub(usize::from(!self.pages.contains(&start)))?;
            let page = self.pages.get_or_insert(start, || read_page(start));
            let length = into.len().min(SNAPSHOT_PAGE_BYTES as usize - offset);
            into.split_off_mut(..length)?.copy_from_slice(page.get(offset..offset + length)?);
            address = address.checked_add(length as u64)?;
        }
        Some(())
    }
}
