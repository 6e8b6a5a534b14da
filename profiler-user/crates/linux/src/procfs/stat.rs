//! What `/proc/PID/stat` says of a process's life so far.

use rustix::time::{ClockId, clock_gettime};

/// A process is dormant only if it is this old, and has had less than this share of a CPU.
const MIN_AGE_SECONDS: f64 = 10.0;
const MAX_SHARE_OF_CPU: f64 = 0.01;

pub struct Stat {
    is_asleep: bool,
    cpu_ticks: u64,
    /// The clock ticks from boot to the process's start.
    pub start_ticks: u64,
}

impl Stat {
    /// Returns `None` if the process has exited.
    pub fn of(pid: u32) -> Option<Self> {
        Self::parse(&super::read(&format!("/proc/{pid}/stat"))?)
    }

    fn parse(text: &str) -> Option<Self> {
        // The name comes before these fields, and may have any characters in it.
        let fields = Vec::from_iter(text.rsplit_once(") ")?.1.split(' '));
        let [user, system, start] =
            [11, 12, 19].map(|index| fields.get(index)?.parse::<u64>().ok());
        Some(Self { is_asleep: fields[0] == "S", cpu_ticks: user? + system?, start_ticks: start? })
    }

    fn is_dormant_at(&self, uptime: f64, ticks_per_second: f64) -> bool {
        let [on_cpu, started] =
            [self.cpu_ticks, self.start_ticks].map(|ticks| ticks as f64 / ticks_per_second);
        let age = uptime - started;
        self.is_asleep && age >= MIN_AGE_SECONDS && on_cpu < age * MAX_SHARE_OF_CPU
    }
}

/// Whether a process is asleep and has hardly run in a long life, so that it is unlikely to be sampled.
pub fn is_dormant(pid: u32) -> bool {
    let (uptime, ticks) =
        (clock_gettime(ClockId::Boottime).tv_sec, rustix::param::clock_ticks_per_second());
    Stat::of(pid).is_some_and(|stat| stat.is_dormant_at(uptime as f64, ticks as f64))
}

#[test]
fn a_process_that_runs_has_run_or_is_young_is_not_dormant() {
    let judge = |(state, user, started)| {
        let stat =
            format!("7 (a) S b) {state} 1 7 7 0 -1 0 0 0 0 0 {user} 5 0 0 20 0 1 0 {started} 0");
        Stat::parse(&stat).unwrap().is_dormant_at(1000.0, 100.0)
    };
    let cases = [("S", 900, 0), ("R", 900, 0), ("S", 1000, 0), ("S", 0, 99_200)];
    assert_eq!(cases.map(judge), [true, false, false, false]);
}
