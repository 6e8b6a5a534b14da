//! Decides which allocation probes the target can afford, and how much it does while it has none.

/// What may be saved up once the limit applies.
const SAVINGS_SECONDS: f64 = 0.02;
/// A target that uses less of a CPU than this is allowed as much as one that uses this.
const MIN_CPUS: f64 = 0.1;
/// The target's own work is taken to be at least this share of its CPU time, however much the probes seem to take.
const MIN_OWN_SHARE: f64 = 0.1;

/// Seconds, either since the start of the recording or between two moments.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub time: f64,
    /// The target's CPU time.
    pub cpu: f64,
    /// The part of that which the probes took.
    pub cost: f64,
}

impl std::ops::Sub for Usage {
    type Output = Self;
    fn sub(self, earlier: Self) -> Self {
        Self {
            time: self.time - earlier.time,
            cpu: self.cpu - earlier.cpu,
            cost: self.cost - earlier.cost,
        }
    }
}

impl Usage {
    fn own_cpu(self) -> f64 {
        (self.cpu - self.cost).max(self.cpu * MIN_OWN_SHARE)
    }

    /// Returns how many times as much work the target did in this time as in `window`. A target that waits for its work
    /// does the same in each second. One that is short of CPU does the same in each second of CPU that the probes leave it.
    pub fn work_over(self, window: Self) -> f64 {
        let by_time = self.time / window.time;
        let (by_cpu, slowdown) = (self.own_cpu() / window.own_cpu(), window.cpu / window.own_cpu());
        if window.cpu > 0.0 { by_cpu.min(by_time * slowdown).max(by_time) } else { by_time }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Every probe is in place, and has been from the start.
    Everything,
    /// Only the starts of allocating functions are probed.
    Requests,
    Paused,
}

/// A token bucket, which the target's CPU time fills and the probes' cost empties.
pub struct RateLimiter {
    /// The limit, as a share of the target's own CPU time.
    share: f64,
    /// The probes may cost this many seconds beyond their share before the limit applies, and a quarter as many more
    /// before they are paused.
    burst_seconds: f64,
    seconds: f64,
    stage: Stage,
}

impl RateLimiter {
    pub fn new(share: f64, burst_seconds: f64) -> Self {
        Self { share, burst_seconds, seconds: burst_seconds, stage: Stage::Everything }
    }

    /// Takes the usage since the last call.
    pub fn next_stage(&mut self, used: Usage) -> Stage {
        // Once limited, the probes aim at a third of their share, since a hit costs more in a real program than in calibration.
        let (share, most) = match self.stage {
            Stage::Everything => (self.share, self.burst_seconds),
            _ => (self.share / 3.0, SAVINGS_SECONDS.max(self.seconds)),
        };
        self.seconds =
            most.min(self.seconds + share * used.own_cpu().max(MIN_CPUS * used.time) - used.cost);
        (self.stage, self.seconds) = match (self.stage, self.seconds < 0.0) {
            (Stage::Everything, false) => (Stage::Everything, self.seconds),
            (Stage::Everything, true) => (Stage::Requests, self.burst_seconds / 4.0),
            (_, false) => (Stage::Requests, self.seconds),
            (_, true) => (Stage::Paused, self.seconds),
        };
        self.stage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the last stage and the probes' share of a minute of a busy target, given their share at each stage.
    fn run(everything: f64, requests: f64) -> (Stage, f64) {
        let (mut limiter, mut stage, mut total) =
            (RateLimiter::new(0.1, 0.2), Stage::Everything, 0.0);
        for _ in 0..1200 {
            let cost = 0.05 * [everything, requests, 0.0][stage as usize];
            (stage, total) =
                (limiter.next_stage(Usage { time: 0.05, cpu: 0.05, cost }), total + cost);
        }
        (stage, total / 60.0)
    }

    #[test]
    fn probes_are_given_up_only_as_far_as_the_limit_demands() {
        assert_eq!(run(0.08, 0.01).0, Stage::Everything);
        assert_eq!(run(0.3, 0.02).0, Stage::Requests);
        for requests in [0.2, 0.6, 0.99] {
            assert!((0.025..0.04).contains(&run(0.99, requests).1), "{requests}");
        }
    }

    #[test]
    fn a_pause_is_weighed_by_cpu_time_only_if_the_probes_held_the_target_back() {
        let work = |pause_cpu, cpu, cost| {
            Usage { time: 10.0, cpu: pause_cpu, cost: 0.0 }.work_over(Usage {
                time: 1.0,
                cpu,
                cost,
            })
        };
        let (busy, paced, idle) =
            (work(10.0, 1.0, 0.5), work(1.25, 0.5, 0.25), work(10.0, 0.0, 0.0));
        assert_eq!([busy, paced, idle], [20.0, 10.0, 10.0]);
    }
}
