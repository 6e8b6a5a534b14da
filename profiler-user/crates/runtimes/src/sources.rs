//! Keeps what many functions of a runtime share and is slow to read, such as where a script's lines end.

use std::any::Any;
use std::rc::Rc;
use std::time::{Duration, Instant};

use lru::LruCache;
use profiler_ebpf::abi::RuntimeInstance;

const BUDGET_BYTES: usize = 32 << 20;
const ENTRY_BYTES: usize = 128;
/// A value that has not been used for this long is dropped, since its process has probably exited.
const KEPT_UNUSED: Duration = Duration::from_secs(60);

/// The sequence number of an instance, an address in its process, and a number that changes if that is reused.
type Key = [u64; 3];

struct Entry {
    value: Rc<dyn Any>,
    bytes: usize,
    last_used: Instant,
}

pub struct SourceCache {
    entries: LruCache<Key, Entry>,
    bytes: usize,
}

impl Default for SourceCache {
    fn default() -> Self {
        Self { entries: LruCache::unbounded(), bytes: 0 }
    }
}

impl SourceCache {
    /// `read` returns the value and its size. A failure is not remembered, since its cause may pass.
    pub(crate) fn get_or_read<T: 'static>(
        &mut self,
        instance: &RuntimeInstance,
        [address, version]: [u64; 2],
        read: impl FnOnce() -> Option<(T, usize)>,
    ) -> Option<Rc<T>> {
        let key = [instance.sequence, address, version];
        if let Some(known) = self.entries.get_mut(&key) {
            known.last_used = Instant::now();
            return known.value.clone().downcast().ok();
        }
        let (value, bytes) = read().map(|(value, bytes)| (Rc::new(value), ENTRY_BYTES + bytes))?;
        let now = Instant::now();
        self.bytes += bytes;
        self.evict(now);
        self.entries.put(key, Entry { value: value.clone(), bytes, last_used: now });
        Some(value)
    }

    fn evict(&mut self, now: Instant) {
        while let Some((_, oldest)) = self.entries.peek_lru()
            && (self.bytes > BUDGET_BYTES || now - oldest.last_used > KEPT_UNUSED)
        {
            self.bytes -= oldest.bytes;
            self.entries.pop_lru();
        }
    }
}

#[test]
fn a_value_is_read_once_until_others_have_taken_its_room() {
    let (mut cache, instance) = (SourceCache::default(), RuntimeInstance::default());
    let mut get = |address, value: u32| {
        *cache.get_or_read(&instance, [address, 0], || Some((value, BUDGET_BYTES / 3))).unwrap()
    };
    assert_eq!(
        [get(1, 10), get(2, 20), get(1, 11), get(3, 30), get(1, 12), get(2, 21)],
        [10, 20, 10, 30, 10, 21]
    );
    cache.evict(Instant::now() + 2 * KEPT_UNUSED);
    assert_eq!((cache.entries.len(), cache.bytes), (0, 0));
}
