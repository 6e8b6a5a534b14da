//! What changed between two sets of profiles, and how sure that is. `docs/comparing.md` has the method.

mod gate;
mod noise;
mod one_sided;
mod side;
#[cfg(test)]
mod tests;

use serde::Serialize;

use super::{Interner, Profile, view};
pub use gate::{Gate, MIN_GATED_SAMPLES, Rises, Verdict};
use noise::Noise;
pub use one_sided::ProcessShare;
use side::{BlockCosts, Side};

/// The accepted probability that a comparison reports any false positive.
const FALSE_POSITIVE_RATE: f64 = 0.01;
/// A function with fewer samples than this on both sides together could never be significant, and
/// is not tested.
const MIN_TESTED_SAMPLES: f64 = 10.0;
/// At most this many functions are taken out of the reference.
const MAX_ELIMINATIONS: usize = 100;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Method {
    /// Whether raw costs are compared, and not each function against the others.
    pub absolute: bool,
    /// Whether a function's cost includes that of all that it calls.
    pub inclusive: bool,
}

impl Method {
    /// Names the cost that is compared.
    pub fn cost(self) -> &'static str {
        if self.inclusive { "inclusive cost" } else { "self cost" }
    }
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    #[serde(flatten)]
    pub method: Method,
    /// The relative change in the absolute cost of one run, and its confidence interval.
    pub total_change: f64,
    pub total_low: f64,
    pub total_high: f64,
    /// The change in each function, starting with the largest significant rise.
    pub functions: Vec<Change>,
    pub samples_before: u64,
    pub samples_after: u64,
    /// The smallest rise that any function could have shown.
    pub smallest_visible_change: Option<f64>,
    /// Whether a side has too few time slices or runs to estimate its noise from, so that its
    /// samples are taken to be independent.
    pub assumes_independence: bool,
    /// The busy processes that only one side has.
    pub only_before: Vec<ProcessShare>,
    pub only_after: Vec<ProcessShare>,
    /// The one function that the others were judged against, if little else was left in the reference.
    #[serde(skip)]
    pub sole_reference: Option<String>,
    /// The lower confidence bound of `total_change` at the significance level of one function.
    #[serde(skip)]
    total_low_as_function: f64,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub name: String,
    /// The relative change in cost. It is `None` for a new function.
    pub change: Option<f64>,
    pub low: Option<f64>,
    pub high: Option<f64>,
    pub significant: bool,
    pub share_before: f64,
    pub share_after: f64,
    /// For a new function, the lower confidence bound of its share.
    #[serde(skip)]
    share_low: f64,
}

/// A change as the logarithm of a ratio.
struct Estimate {
    log: f64,
    noise: Noise,
}

impl Estimate {
    fn is_significant(&self, level: f64) -> bool {
        self.log.is_finite() && self.log.abs() > self.noise.margin(level)
    }
}

/// For each side, the summed cost that a function's cost is divided by.
type Baselines = [BlockCosts; 2];

fn estimate(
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

struct SignificanceTest<'a> {
    sides: &'a [Side; 2],
    /// The significance level for one function, after the Bonferroni correction.
    level: f64,
    /// Which functions are taken to be unchanged, and their summed costs. It is `None` when
    /// absolute costs are compared.
    reference: Option<(Vec<bool>, Baselines)>,
    is_inclusive: bool,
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
    fn remove_changed_from_reference(&mut self, tested: &[usize]) -> Option<usize> {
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
    fn change(&self, function: usize, name: String) -> (Change, Option<f64>) {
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

impl Comparison {
    /// Returns `None` if a side has no samples.
    pub fn of(
        before: &[Profile],
        after: &[Profile],
        options: &view::ViewOptions,
        method: Method,
    ) -> Option<Self> {
        let Method { absolute, inclusive } = method;
        let mut names = Interner::default();
        let sides = [before, after].map(|runs| Side::of(runs, options, inclusive, &mut names));
        if sides.iter().any(|side| side.all.total() <= 0.0) {
            return None;
        }
        let names = names.into_list();
        let samples = |function| sides.iter().map(|side| side.costs(function).samples).sum::<f64>();
        let tested = Vec::from_iter(
            (0..names.len()).filter(|function| samples(*function) >= MIN_TESTED_SAMPLES),
        );

        // A function that is on one side only, and has too many samples for that to be chance, is
        // kept out of the reference.
        let on_both = |function| sides.iter().all(|side| side.costs(function).total() > 0.0);
        let members = Vec::from_iter(
            (0..names.len())
                .map(|function| on_both(function) || samples(function) < MIN_TESTED_SAMPLES),
        );
        let excluded = || (0..names.len()).filter(|function| !members[*function]);
        let sums = sides.each_ref().map(|side| {
            excluded().fold(side.all.clone(), |sum, function| sum.minus(side.costs(function)))
        });
        let is_judged = |function: &usize| {
            let each = sides.iter().map(|side| side.inclusive_costs(*function).samples);
            each.sum::<f64>() >= MIN_TESTED_SAMPLES
        };
        let judged =
            if inclusive { (0..names.len()).filter(is_judged).count() } else { tested.len() };
        let level = FALSE_POSITIVE_RATE / (judged + usize::from(absolute)).max(1) as f64;
        let mut test = SignificanceTest {
            sides: &sides,
            level,
            reference: (!absolute).then_some((members, sums)),
            is_inclusive: inclusive,
        };
        let doubtful = test.remove_changed_from_reference(&tested);
        let alone = test.reference.as_ref().and_then(|(members, _)| {
            match Vec::from_iter(tested.iter().filter(|function| members[**function]))[..] {
                [function] if tested.len() > 1 => Some(*function),
                _ => None,
            }
        });
        let sole_reference =
            alone.or(doubtful).map(|function| names[crate::Id::at(function)].clone());

        let changes =
            names.into_iter().enumerate().map(|(function, name)| test.change(function, name));
        let (mut functions, margins): (Vec<Change>, Vec<Option<f64>>) = changes.unzip();
        functions.sort_by(|a, b| {
            b.rank()
                .partial_cmp(&a.rank())
                .unwrap_or(std::cmp::Ordering::Equal)
                .then(a.name.cmp(&b.name))
        });
        let total = estimate(&sides, sides.each_ref().map(|side| &side.all), None);
        let [only_before, only_after] = one_sided::processes(before, after);
        Some(Self {
            only_before,
            only_after,
            total_change: total.log.exp_m1(),
            method,
            sole_reference,
            total_low: (total.log - total.noise.margin(FALSE_POSITIVE_RATE)).exp_m1(),
            total_high: (total.log + total.noise.margin(FALSE_POSITIVE_RATE)).min(100.0).exp_m1(),
            total_low_as_function: (total.log - total.noise.margin(level)).exp_m1(),
            functions,
            samples_before: sides[0].all.samples.round() as u64,
            samples_after: sides[1].all.samples.round() as u64,
            smallest_visible_change: margins
                .into_iter()
                .flatten()
                .reduce(f64::min)
                .map(|margin| margin.min(100.0).exp_m1()),
            assumes_independence: sides.iter().any(|side| side.blocks() < 2),
        })
    }

    /// Returns how many samples each side would need to show a rise of `wanted`, or `None` if there
    /// are enough.
    pub fn samples_needed(&self, wanted: f64) -> Option<u64> {
        let have = self.samples_before.min(self.samples_after);
        let times = self
            .smallest_visible_change
            .map_or(1.0, |visible| (visible.ln_1p() / wanted.max(0.001).ln_1p()).powi(2));
        Some(((have as f64 * times) as u64).max(MIN_GATED_SAMPLES)).filter(|needed| *needed > have)
    }
}

impl Change {
    pub fn is_rise(&self) -> bool {
        self.change.is_none_or(|change| change > 0.0)
    }

    /// Returns a key that sorts significant rises first, then significant falls, and then the rest
    /// by their share.
    fn rank(&self) -> (u8, f64) {
        match (self.significant, self.is_rise()) {
            (true, true) => (2, self.change.unwrap_or(1e50 * self.share_after)),
            (true, false) => (1, -self.change.unwrap_or(0.0)),
            (false, _) => (0, self.share_before + self.share_after),
        }
    }

    /// Formats the change as in `+10.2%`, `new` or `gone`.
    pub fn in_words(&self) -> String {
        match self.change {
            None => "new".into(),
            Some(_) if self.share_after == 0.0 => "gone".into(),
            Some(change) => format!("{:+.1}%", change * 100.0),
        }
    }
}
