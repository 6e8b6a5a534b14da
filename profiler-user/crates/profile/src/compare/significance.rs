//! Tests which changes of cost are more than noise.

use super::Change;
use super::noise::Noise;
use super::side::{BlockCosts, Side};

/// The accepted probability that a comparison reports any false positive.
pub const FALSE_POSITIVE_RATE: f64 = 0.01;
/// A function with fewer samples than this on both sides together could never be significant, and
/// is not tested.
pub const MIN_TESTED_SAMPLES: f64 = 10.0;
/// At most this many functions are taken out of the reference.
const MAX_ELIMINATIONS: usize = 100;

/// A change as the logarithm of a ratio.
pub struct Estimate {
    pub log: f64,
    pub noise: Noise,
}

impl Estimate {
    fn is_significant(&self, level: f64) -> bool {
        self.log.is_finite() && self.log.abs() > self.noise.margin(level)
    }
}

/// For each side, the summed cost that a function's cost is divided by.
type Baselines = [BlockCosts; 2];

pub fn estimate(
    sides: &[Side; 2],
    self_cost: [&BlockCosts; 2],
    against: Option<&Baselines>,
) -> Estimate {
    let several_runs = sides.iter().all(|side| side.runs() > 1);
    let [before, after] = [0, 1].map(|index| {
        let (side, baseline) = (&sides[index], against.map(|both| &both[index]));
        let per = baseline.map_or(side.runs() as f64, BlockCosts::total);
        (
            (self_cost[index].total() / per).ln(),
            Noise::of(side, self_cost[index], baseline, several_runs),
        )
    });
    let share = (0..2).map(|index| self_cost[index].total() / sides[index].all.total() / 2.0).sum();
    let noise = before.1 + after.1;
    let noise = if several_runs { noise } else { noise + Noise::of_drift(share) };
    Estimate { log: after.0 - before.0, noise }
}

pub struct SignificanceTest<'a> {
    pub sides: &'a [Side; 2],
    /// The significance level for one function, after the Bonferroni correction.
    pub level: f64,
    /// Which functions are taken to be unchanged, and their summed costs. It is `None` when
    /// absolute costs are compared.
    pub reference: Option<(Vec<bool>, Baselines)>,
    pub is_inclusive: bool,
}

impl SignificanceTest<'_> {
    fn self_cost(&self, function: usize) -> [&BlockCosts; 2] {
        self.sides.each_ref().map(|side| side.costs(function))
    }

    /// Returns the costs of the reference without those of `function`.
    fn others(&self, function: usize) -> Option<Baselines> {
        let (members, sums) = self.reference.as_ref()?;
        Some([0, 1].map(|index| {
            if members[function] {
                sums[index].minus(self.self_cost(function)[index])
            } else {
                sums[index].clone()
            }
        }))
    }

    fn against_others(&self, function: usize) -> Estimate {
        estimate(self.sides, self.self_cost(function), self.others(function).as_ref())
    }

    /// Repeatedly removes the most significant change from the reference, so that one function's
    /// change is not seen as the opposite change in all the others. Returns a function that was left in
    /// it although it may as well be what changed.
    pub fn remove_changed_from_reference(&mut self, tested: &[usize]) -> Option<usize> {
        let mut doubtful = None;
        for _ in 0..MAX_ELIMINATIONS {
            let (members, _) = self.reference.as_ref()?;
            let members = tested.iter().filter(|function| members[**function]);
            let mut estimates =
                Vec::from_iter(members.map(|function| (*function, self.against_others(*function))));
            estimates.retain(|(_, estimate)| estimate.log.is_finite());
            let t_statistic =
                |estimate: &Estimate| estimate.log.abs() / estimate.noise.variance.sqrt();
            estimates.sort_by(|a, b| t_statistic(&b.1).total_cmp(&t_statistic(&a.1)));
            let Some((mut function, surest)) = estimates
                .first()
                .map(|(function, estimate)| (*function, estimate))
                .filter(|(_, estimate)| estimate.is_significant(self.level))
            else {
                break;
            };
            let opposite = estimates.iter().find(|(_, estimate)| estimate.log * surest.log < 0.0);
            if let Some(&(other, _)) = opposite.filter(|(other, estimate)| {
                estimate.is_significant(self.level) && self.explains(*other, function)
            }) {
                let [riser, faller] =
                    if surest.log > 0.0 { [function, other] } else { [other, function] };
                let is_fall = self.is_raw_fall(riser);
                (function, doubtful) =
                    if is_fall { (faller, Some(riser)) } else { (riser, Some(faller)) };
            }
            let others = self.others(function);
            if let Some(((members, sums), others)) = self.reference.as_mut().zip(others) {
                (members[function], *sums) = (false, others);
            }
        }
        doubtful
    }

    /// Whether `function` would show no change if `other` left the reference. Two functions that have nearly all
    /// the time mirror each other in this way, and only noise makes one of them the surer.
    fn explains(&self, other: usize, function: usize) -> bool {
        let Some(others) = self.others(function) else { return false };
        let rest = [0, 1].map(|index| others[index].minus(self.self_cost(other)[index]));
        rest.iter().any(|costs| costs.samples < 1.0)
            || !estimate(self.sides, self.self_cost(function), Some(&rest))
                .is_significant(self.level)
    }

    /// Whether raw costs show that a function has only seemed to rise: its own is as it was, and the total has fallen.
    /// Otherwise the rise is believed, so that a gate does not miss it.
    fn is_raw_fall(&self, riser: usize) -> bool {
        let raw = |costs| estimate(self.sides, costs, None).log;
        let (own, total) =
            (raw(self.self_cost(riser)), raw(self.sides.each_ref().map(|side| &side.all)));
        own.abs() < -total / 2.0
    }

    /// Returns the change in one function, and the margin of error of its logarithm if it has one.
    pub fn change(&self, function: usize, name: String) -> (Change, Option<f64>) {
        let (cost, others) = match self.is_inclusive {
            // The reference may hold a part of this cost. That can only make a change look smaller and less sure.
            true => (
                self.sides.each_ref().map(|side| side.inclusive_costs(function)),
                self.reference.as_ref().map(|(_, sums)| sums.clone()),
            ),
            false => (self.self_cost(function), self.others(function)),
        };
        let [share_before, share_after] =
            [0, 1].map(|index| cost[index].total() / self.sides[index].all.total());
        let mut change = Change {
            name,
            change: Some(0.0),
            low: None,
            high: None,
            significant: false,
            share_before,
            share_after,
            share_low: 0.0,
        };
        if let Some(present) = [1, 0].into_iter().find(|index| cost[1 - index].total() == 0.0) {
            // The function ran on one side only. That is significant if it is unlikely that all of
            // its samples fell on that side by chance.
            let samples =
                1.0 / Noise::of(&self.sides[present], cost[present], None, false).variance;
            let [here, there] = [present, 1 - present].map(|index| self.sides[index].all.samples);
            change.significant = samples * ((here + there) / here).ln() > -(self.level / 2.0).ln();
            change.share_low =
                share_after * (1.0 - Noise::independent(samples).margin(self.level)).max(0.0);
            (change.change, change.low) =
                ((present == 0).then_some(-1.0), (present == 0).then_some(-1.0));
            change.high =
                change.low.map(|_| -(self.level / 2.0).ln() / (samples * there / here) - 1.0);
            change.significant &= change.high.is_none_or(|high| high < 0.0);
            change.significant &=
                Noise::of_drift(share_before + share_after).margin(self.level) < 1.0;
            return (change, None);
        }
        let Estimate { log, noise } = estimate(self.sides, cost, others.as_ref());
        // The reference has no other function, so no relative change can be computed.
        if !log.is_finite() {
            return (change, None);
        }
        let margin = noise.margin(self.level);
        let [low, middle, high] =
            [log - margin, log, log + margin].map(|bound| Some(bound.min(100.0).exp_m1()));
        (
            Change { change: middle, low, high, significant: log.abs() > margin, ..change },
            Some(margin),
        )
    }
}
