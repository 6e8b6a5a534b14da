//! What a recording has cost, with this process's own part.

use crate::profile::Overhead;
use crate::target::procfs;

/// Memory has two peaks, which are not added up: with the workers while sampling, and without them
/// while drawing.
pub struct Meter {
    own_while_sampling: u64,
    counted_twice: u64,
}

fn own_peak() -> u64 {
    procfs::peak_rss("self").unwrap_or(0)
}

impl Meter {
    /// Each ring is mapped twice, so that a record can wrap around its end.
    pub fn at_end_of_sampling(ring_bytes: u64) -> Self {
        Self { own_while_sampling: own_peak(), counted_twice: ring_bytes }
    }

    /// `others` is the cost of the workers and the BPF program.
    pub fn total(&self, others: Overhead) -> Overhead {
        Overhead {
            cpu_seconds: others.cpu_seconds + procfs::cpu_seconds(0).unwrap_or(0.0),
            peak_rss_bytes: self.peak(others.peak_rss_bytes, own_peak()),
        }
    }

    fn peak(&self, workers: u64, own: u64) -> u64 {
        let sampling = self.own_while_sampling.saturating_sub(self.counted_twice) + workers;
        sampling.max(if own > self.own_while_sampling { own } else { 0 })
    }
}

#[test]
fn the_peak_is_that_of_one_moment_and_counts_each_ring_once() {
    let meter = Meter { own_while_sampling: 100, counted_twice: 40 };
    assert_eq!([meter.peak(10, 100), meter.peak(10, 120), meter.peak(90, 120)], [70, 120, 150]);
}
