//! Works out how many samples a perf event did not deliver.

use bpfprof_profile::Rate;
use profiler_ebpf::abi::CpuCounters;

use super::Counter;

/// What the kernel says about the sampling events of one CPU. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventTimes {
    pub count: u64,
    pub enabled: u64,
    /// This is less than `enabled` if other events took turns with ours on the PMU's counters.
    pub running: u64,
    /// The part of `running` for which the kernel had stopped the event for coming too often.
    pub throttled: u64,
}

impl std::ops::Add for EventTimes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            enabled: self.enabled + other.enabled,
            running: self.running + other.running,
            throttled: self.throttled + other.throttled,
        }
    }
}

/// The samples that were due and never ran the BPF program.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Missed {
    /// The event counted, and the kernel did not run the program.
    pub skipped: u64,
    /// The event was stopped, so these two are estimated from its rate while it ran.
    pub throttled: u64,
    pub multiplexed: u64,
}

impl EventTimes {
    pub fn missed(self, event: &Counter, rate: Rate, counters: &CpuCounters) -> Missed {
        let counting = self.running.saturating_sub(self.throttled);
        let at_same_rate = |nanoseconds: u64| {
            let estimate =
                (u128::from(counters.runs) * u128::from(nanoseconds)).checked_div(counting.into());
            match (estimate, rate) {
                (Some(estimate), _) => estimate as u64,
                (None, Rate::Frequency(hertz)) => (hertz as f64 * nanoseconds as f64 / 1e9) as u64,
                // An event that never had a counter has no rate, and must not read as lossless.
                (None, Rate::Period(_)) => (nanoseconds > 0).into(),
            }
        };
        // Whether a throttled clock goes on counting depends on the kernel, so its time is used.
        let count = if event.is_clock() { counting } else { self.count };
        Missed {
            skipped: skipped(event, rate, count, counters),
            throttled: at_same_rate(self.throttled),
            multiplexed: at_same_rate(self.enabled.saturating_sub(self.running)),
        }
    }
}

/// Compares the event's own `count` with the periods that the BPF program saw.
fn skipped(event: &Counter, rate: Rate, count: u64, counters: &CpuCounters) -> u64 {
    let period = match rate {
        // The clock counts in both modes, whichever it samples.
        _ if event.is_clock() && !event.samples_both_modes() => return 0,
        Rate::Period(period) => period,
        Rate::Frequency(hertz) if event.is_clock() => 1_000_000_000 / hertz,
        // The kernel varies the period of a software event widely, so its average says nothing.
        Rate::Frequency(_) if !event.is_hardware() || counters.runs == 0 => return 0,
        Rate::Frequency(_) => counters.periods / counters.runs,
    };
    // The period that is in progress has not produced its sample yet.
    (count.saturating_sub(counters.periods) / period.max(1)).saturating_sub(1)
}

#[test]
fn each_way_to_miss_a_sample_is_counted_once() {
    const SECOND: u64 = 1_000_000_000;
    let counters = CpuCounters { runs: 750, periods: 750_000_000, ..CpuCounters::default() };
    let missed = |event: &Counter, [count, running, throttled]: [u64; 3]| {
        let times = EventTimes { count, enabled: SECOND, running, throttled };
        let Missed { skipped, throttled, multiplexed } =
            times.missed(event, Rate::Frequency(1000), &counters);
        [skipped, throttled, multiplexed]
    };
    assert_eq!(missed(&Counter::CLOCK, [SECOND, SECOND, 0]), [249, 0, 0]);
    assert_eq!(missed(&Counter::CLOCK, [SECOND, SECOND, SECOND / 4]), [0, 250, 0]);
    assert_eq!(missed(&Counter::CYCLES, [751_900_000, SECOND, 0]), [0, 0, 0]);
    assert_eq!(missed(&Counter::CYCLES, [750_000_000, SECOND / 2, SECOND / 4]), [0, 750, 1500]);
    assert_eq!(missed(&Counter::CYCLES, [0, 0, 0]), [0, 0, 1000]);
}
