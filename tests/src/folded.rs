//! Queries on a profile in folded form.

use std::fmt;

/// No share is computed from fewer samples than this.
pub const MIN_SAMPLES: u64 = 20;

pub struct Folded {
    pub text: String,
}

/// Whether `frames` has each of `path`, in order but perhaps with others between.
pub fn passes(frames: &[&str], path: &[&str]) -> bool {
    let mut frames = frames.iter();
    path.iter().all(|wanted| frames.any(|frame| frame == wanted))
}

fn is_interrupt(frames: &[&str]) -> bool {
    frames.iter().any(|frame| ["[softirq]", "[hardirq]"].contains(frame))
}

impl Folded {
    pub fn stacks(&self) -> impl Iterator<Item = (Vec<&str>, u64)> {
        self.text.lines().map(|line| {
            let (frames, weight) = line.rsplit_once(' ').unwrap();
            (frames.split(';').collect(), weight.parse().unwrap())
        })
    }

    /// Fails on an empty profile, of which every claim that something is absent would hold.
    #[track_caller]
    pub fn weight_where(&self, holds: impl Fn(&[&str]) -> bool) -> u64 {
        assert!(!self.text.is_empty(), "there are no samples");
        self.stacks().filter(|(frames, _)| holds(frames)).map(|(_, weight)| weight).sum()
    }

    pub fn total(&self) -> u64 {
        self.stacks().map(|(_, weight)| weight).sum()
    }

    /// Returns the weight of the stacks that pass through these frames.
    #[track_caller]
    pub fn under(&self, path: &[&str]) -> u64 {
        self.weight_where(|frames| passes(frames, path))
    }

    /// Returns the weight of the stacks in which each of these frames calls the next.
    #[track_caller]
    pub fn along(&self, calls: &[&str]) -> u64 {
        self.weight_where(|frames| frames.windows(calls.len()).any(|window| window == calls))
    }

    #[track_caller]
    pub fn share(&self, weight: u64) -> f64 {
        assert!(self.total() >= MIN_SAMPLES, "too few samples to show a share:\n{self}");
        weight as f64 / self.total() as f64
    }

    /// Returns the share of the stacks that pass through these frames. That of an interrupt is of the whole profile,
    /// and any other is of [`Self::of_tasks`].
    #[track_caller]
    pub fn share_under(&self, path: &[&str]) -> f64 {
        let whole = if is_interrupt(path) { self } else { &self.of_tasks() };
        whole.share(whole.under(path))
    }

    /// Returns the stacks without those of interrupts. The work that other tests leave to the kernel lands on any task, so
    /// a program's known shares do not count it.
    pub fn of_tasks(&self) -> Self {
        self.filter(|frames| !is_interrupt(frames))
    }

    /// Returns the stacks that pass through these frames.
    pub fn only(&self, path: &[&str]) -> Self {
        self.filter(|frames| passes(frames, path))
    }

    fn filter(&self, holds: impl Fn(&[&str]) -> bool) -> Self {
        let kept = self.text.lines().zip(self.stacks()).filter(|(_, (frames, _))| holds(frames));
        Self { text: kept.map(|(line, _)| format!("{line}\n")).collect() }
    }

    /// Asserts that at least `share` of the tasks' own samples is in `calls`.
    #[track_caller]
    pub fn assert_mostly(&self, share: f64, calls: &[&str]) {
        let own = self.of_tasks();
        let found = own.share(own.along(calls));
        assert!(found >= share, "only {found:.3} is in {calls:?}\n{self}");
    }
}

/// Shows the heaviest stacks, for a failing test's message.
impl fmt::Display for Folded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut stacks: Vec<_> = self.stacks().collect();
        stacks.sort_by_key(|(_, weight)| std::cmp::Reverse(*weight));
        stacks
            .iter()
            .take(20)
            .try_for_each(|(frames, weight)| writeln!(f, "{weight:>8} {:.1200}", frames.join(";")))
    }
}

/// Asserts that a measured share is the expected one, within four standard errors plus two
/// percentage points for the program's own bookkeeping.
#[track_caller]
pub fn assert_share(what: &str, measured: f64, expected: f64, samples: u64) {
    assert!(samples >= 100, "{samples} samples cannot show a share");
    let tolerance = 4.0 * (expected * (1.0 - expected) / samples as f64).sqrt() + 0.02;
    assert!(
        (measured - expected).abs() <= tolerance,
        "{what}: {measured:.3}, not {expected} ± {tolerance:.3}"
    );
}
