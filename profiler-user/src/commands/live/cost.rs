//! What a recording has cost, with this process's own part.

use bpfprof_profile::Overhead;

use crate::target::procfs;

/// Memory has three peaks, which are not added up: while sampling, with the workers; while the
/// profile is put together; and while drawing, without the rings.
pub struct Meter {
    /// This process's peak so far, at the end of the first two.
    own: [u64; 2],
    counted_twice: u64,
}

fn own_peak() -> u64 {
    procfs::peak_rss("self").unwrap_or(0)
}

impl Meter {
    /// Each ring is mapped twice, so that a record can wrap around its end.
    pub fn at_end_of_sampling(ring_bytes: u64) -> Self {
        Self { own: [own_peak(); 2], counted_twice: ring_bytes }
    }

    /// Not before: a page touched in between would make a peak that holds the rings twice pass for
    /// one of drawing.
    pub fn note_closed_rings(&mut self) {
        self.own[1] = own_peak();
    }

    /// `others` is the cost of the workers and the BPF program.
    pub fn total(&self, others: Overhead) -> Overhead {
        Overhead {
            cpu_seconds: others.cpu_seconds + procfs::cpu_seconds(0).unwrap_or(0.0),
            peak_rss_bytes: self.peak(others.peak_rss_bytes, own_peak()),
        }
    }

    fn peak(&self, workers: u64, own: u64) -> u64 {
        let [sampling, building] = self.own.map(|it| it.saturating_sub(self.counted_twice));
        (sampling + workers).max(building).max(if own > self.own[1] { own } else { 0 })
    }
}

#[test]
fn the_peak_is_that_of_one_moment_and_counts_each_ring_once() {
    let meter = Meter { own: [100, 115], counted_twice: 40 };
    assert_eq!([meter.peak(20, 115), meter.peak(10, 115), meter.peak(10, 120)], [80, 75, 120]);
}
