//! Tells the processes that are unlikely to be sampled.

use rustix::time::{ClockId, clock_gettime};

const MIN_AGE_SECONDS: f64 = 10.0;
const MAX_SHARE_OF_CPU: f64 = 0.01;

/// Whether a process is asleep, and has hardly run in a long life.
pub fn is_dormant(pid: u32) -> bool {
    let (uptime, ticks) =
        (clock_gettime(ClockId::Boottime).tv_sec, rustix::param::clock_ticks_per_second());
    let stat = super::read(&format!("/proc/{pid}/stat")).unwrap_or_default();
    is_dormant_by(&stat, uptime as f64, ticks as f64).unwrap_or(false)
}

fn is_dormant_by(stat: &str, uptime: f64, ticks_per_second: f64) -> Option<bool> {
    // The name comes before these fields, and may have any characters in it.
    let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' '));
    let [user, system, started] =
        [11, 12, 19].map(|index| Some(fields.get(index)?.parse::<f64>().ok()? / ticks_per_second));
    let age = uptime - started?;
    Some(fields[0] == "S" && age >= MIN_AGE_SECONDS && user? + system? < age * MAX_SHARE_OF_CPU)
}

#[test]
fn a_process_that_runs_has_run_or_is_young_is_not_dormant() {
    let judge = |(state, user, started)| {
        let stat =
            format!("7 (a) S b) {state} 1 7 7 0 -1 0 0 0 0 0 {user} 5 0 0 20 0 1 0 {started} 0");
        is_dormant_by(&stat, 1000.0, 100.0).unwrap()
    };
    let cases = [("S", 900, 0), ("R", 900, 0), ("S", 1000, 0), ("S", 0, 99_200)];
    assert_eq!(cases.map(judge), [true, false, false, false]);
}
