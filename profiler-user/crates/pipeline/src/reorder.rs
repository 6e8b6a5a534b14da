//! Puts the events of many ring buffers back into the order in which they happened.

pub struct ReorderBuffer<T> {
    ordered: Vec<(u64, T)>,
    /// These need their place among the others, and none among themselves.
    loose: Vec<(u64, T)>,
}

impl<T> Default for ReorderBuffer<T> {
    fn default() -> Self {
        Self { ordered: Vec::new(), loose: Vec::new() }
    }
}

impl<T> ReorderBuffer<T> {
    pub fn push(&mut self, time: u64, item: T) {
        self.ordered.push((time, item));
    }

    /// Takes an item whose order among the other loose items does not matter, as that of most samples does not. They are
    /// left as they came, so that their memory is read in sequence.
    pub fn push_loose(&mut self, time: u64, item: T) {
        self.loose.push((time, item));
    }

    /// Removes all items up to the watermark. The ordered ones come by time, and then as they were pushed. Each loose one
    /// comes after every ordered one that is not later.
    pub fn take_until(&mut self, watermark: u64) -> impl Iterator<Item = (u64, T)> + use<T> {
        let due = |items: &mut Vec<(u64, T)>| {
            let later = items.extract_if(.., |(time, _)| *time > watermark).collect();
            std::mem::replace(items, later)
        };
        let (mut ordered, mut loose) = (due(&mut self.ordered), due(&mut self.loose));
        ordered.sort_by_key(|(time, _)| *time);
        if !ordered.is_empty() {
            loose.sort_by_cached_key(|(time, _)| {
                ordered.partition_point(|(other, _)| other <= time)
            });
        }
        let (mut ordered, mut loose) =
            (ordered.into_iter().peekable(), loose.into_iter().peekable());
        std::iter::from_fn(move || {
            let is_first =
                |(time, _): &(u64, T)| ordered.peek().is_none_or(|(other, _)| time < other);
            loose.next_if(is_first).or_else(|| ordered.next())
        })
    }
}

#[test]
fn an_item_past_the_watermark_waits_for_earlier_ones() {
    let mut buffer = ReorderBuffer::default();
    for (time, item) in [(5, 'a'), (9, 'b'), (2, 'c'), (5, 'd')] {
        buffer.push(time, item);
    }
    assert!(buffer.take_until(5).eq([(2, 'c'), (5, 'a'), (5, 'd')]));
    buffer.push(7, 'e');
    assert!(buffer.take_until(u64::MAX).eq([(7, 'e'), (9, 'b')]));
}

#[test]
fn a_loose_item_keeps_its_place_among_the_others() {
    let mut buffer = ReorderBuffer::default();
    [7, 4, 9, 5, 1, 6].into_iter().for_each(|time| buffer.push_loose(time, 'l'));
    buffer.push(5, 'o');
    assert!(buffer.take_until(8).eq([(4, 'l'), (1, 'l'), (5, 'o'), (7, 'l'), (5, 'l'), (6, 'l')]));
    assert!(buffer.take_until(9).eq([(9, 'l')]));
}
