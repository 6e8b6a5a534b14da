//! Measures the overhead of a recording, including that of this process.

use std::sync::LazyLock;

use bpfprof_linux::procfs;
use bpfprof_profile::Overhead;

/// The process's CPU time when bpfprof began. It includes that of any program that ran in it before an exec.
pub static CPU_SECONDS_AT_START: LazyLock<f64> = LazyLock::new(own_cpu_seconds);

/// Memory use has three peaks, of which the highest counts: while sampling, when the workers add to
/// it; while the profile is put together; and while outputs are written, after the rings are closed.
pub struct OverheadMeter {
    /// This process's peak resident memory at the end of each of the first two phases.
    own: [u64; 2],
    /// Each ring is mapped twice, so that a record can wrap around its end, and the kernel counts
    /// both mappings.
    counted_twice: u64,
}

fn own_cpu_seconds() -> f64 {
    procfs::cpu_seconds(0).unwrap_or(0.0)
}

fn own_peak() -> u64 {
    procfs::peak_rss("self").unwrap_or(0)
}

impl OverheadMeter {
    pub fn at_end_of_sampling(ring_bytes: u64) -> Self {
        Self { own: [own_peak(); 2], counted_twice: ring_bytes }
    }

    /// Call this only after the rings are closed. Otherwise a peak that still counts them twice could
    /// be taken for the peak of writing the outputs.
    pub fn note_closed_rings(&mut self) {
        self.own[1] = own_peak();
    }

    /// `others` is the overhead of the workers and the BPF program.
    pub fn total(&self, others: Overhead) -> Overhead {
        Overhead {
            cpu_seconds: others.cpu_seconds + own_cpu_seconds() - *CPU_SECONDS_AT_START,
            peak_rss_bytes: self.peak(others.peak_rss_bytes, own_peak()),
        }
    }

    fn peak(&self, workers: u64, own: u64) -> u64 {
        let [sampling, building] = self.own.map(|peak| peak.saturating_sub(self.counted_twice));
        (sampling + workers).max(building).max(if own > self.own[1] { own } else { 0 })
    }
}

#[test]
fn the_peak_is_that_of_one_moment_and_counts_each_ring_once() {
    let meter = OverheadMeter { own: [100, 115], counted_twice: 40 };
    assert_eq!([meter.peak(20, 115), meter.peak(10, 115), meter.peak(10, 120)], [80, 75, 120]);
}
