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

    /// Removes and returns all items up to the watermark, earliest first. Items of equal time stay
    /// in the order in which they were pushed.
    pub fn take_until(&mut self, watermark: u64) -> Vec<(u64, T)> {
        // Long runs of the items are in order already, which a stable sort makes use of.
        self.0.sort_by_key(|(time, _)| *time);
        let later = self.0.split_off(self.0.partition_point(|(time, _)| *time <= watermark));
        std::mem::replace(&mut self.0, later)
    }
}

#[test]
fn an_item_past_the_watermark_waits_for_earlier_ones() {
    let mut buffer = ReorderBuffer::default();
    for (time, item) in [(5, 'a'), (9, 'b'), (2, 'c'), (5, 'd')] {
        buffer.push(time, item);
    }
    assert_eq!(buffer.take_until(5), [(2, 'c'), (5, 'a'), (5, 'd')]);
    buffer.push(7, 'e');
    assert_eq!(buffer.take_until(u64::MAX), [(7, 'e'), (9, 'b')]);
}
