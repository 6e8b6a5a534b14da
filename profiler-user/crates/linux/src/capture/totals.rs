//! Accounts for every sample: taken, kept, dropped or skipped.

/// The BPF program's counters, added up over all CPUs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// How many times the event was due to be sampled.
    pub runs: u64,
    /// Samples that passed the filter and went into a ring.
    pub sent: u64,
    /// Samples that passed the filter and found their ring full, or another probe at work on their CPU.
    pub dropped: u64,
    /// Samples that were due, for which the kernel never ran the program.
    pub skipped: u64,
    /// An estimate of the samples that were due while the kernel had throttled the event.
    pub throttled: u64,
    /// An estimate of the samples that were due while other events had the PMU's counters.
    pub multiplexed: u64,
    /// Samples whose walk was left for userspace to finish.
    pub deferred: u64,
    /// Context switches of threads for which there was no room in the map of tracked threads.
    pub untracked_switches: u64,
    /// Records other than samples that found their ring full.
    pub lost_records: u64,
    pub bpf_nanoseconds: u64,
    /// For `cycles`, those of all tasks on the sampled CPUs, and the time for which those CPUs were busy.
    pub cycles: u64,
    pub busy_nanoseconds: u64,
}

impl Totals {
    /// Raises these losses to those of `now`, and returns by how much. An estimate may fall again, and
    /// what has been reported must then not be reported twice.
    pub fn advance_to(&mut self, now: Self) -> Self {
        let (before, mut growth) = (&mut std::mem::replace(self, now), now);
        for ((total, growth), before) in
            self.losses().into_iter().zip(growth.losses()).zip(before.losses())
        {
            (*total, *growth) = ((*total).max(*before), total.saturating_sub(*before));
        }
        growth
    }

    /// The counts that a profile reports, and those that they are compared with.
    fn losses(&mut self) -> [&mut u64; 9] {
        let Self {
            runs,
            dropped,
            skipped,
            throttled,
            multiplexed,
            untracked_switches,
            lost_records,
            cycles,
            busy_nanoseconds,
            ..
        } = self;
        [
            runs,
            dropped,
            skipped,
            throttled,
            multiplexed,
            untracked_switches,
            lost_records,
            cycles,
            busy_nanoseconds,
        ]
    }
}
