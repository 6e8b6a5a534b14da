//! Puts the events of many ring buffers back into the order in which they happened.

pub struct ReorderBuffer<T>(Vec<(u64, T)>);

impl<T> Default for ReorderBuffer<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> ReorderBuffer<T> {
    pub fn push(&mut self, time: u64, item: T) {
        self.0.push((time, item));
    }

    /// Returns the items that `take_until` would, in no order, and leaves them.
    pub fn until(&self, watermark: u64) -> impl Iterator<Item = &T> {
        self.0.iter().filter(move |(time, _)| *time <= watermark).map(|(_, item)| item)
    }

    /// Removes all items up to the watermark. They come by time, and then as they were pushed.
    pub fn take_until(&mut self, watermark: u64) -> Vec<(u64, T)> {
        let later = self.0.extract_if(.., |(time, _)| *time > watermark).collect();
        let mut due = std::mem::replace(&mut self.0, later);
        due.sort_by_cached_key(|(time, _)| *time);
        due
    }
}

#[test]
fn an_item_past_the_watermark_waits_for_earlier_ones() {
    let mut buffer = ReorderBuffer::default();
    for (time, item) in [(5, 'a'), (9, 'b'), (2, 'c'), (5, 'd')] {
        buffer.push(time, item);
    }
    assert_eq!(String::from_iter(buffer.until(5)), "acd");
    assert_eq!(buffer.take_until(5), [(2, 'c'), (5, 'a'), (5, 'd')]);
    buffer.push(7, 'e');
    assert_eq!(buffer.take_until(u64::MAX), [(7, 'e'), (9, 'b')]);
}
