//! What changed between two sets of profiles, and how sure that is. `docs/comparing.md` has the method.

mod noise;
mod side;
#[cfg(test)]
mod tests;

use serde::Serialize;

use super::{Interner, Profile, view};
use noise::Noise;
use side::{Costs, Side};

/// The chance of any false alarm in a whole comparison.
const FALSE_ALARMS: f64 = 0.01;
/// With fewer samples than this on both sides together, a function could never be significant.
const MIN_TESTED_SAMPLES: f64 = 10.0;
/// With fewer samples than this on a side, a gate does not pass.
pub const MIN_GATED_SAMPLES: u64 = 1000;
/// At most this many functions are taken out of the reference.
const MAX_ELIMINATIONS: usize = 100;

#[derive(Debug, Serialize)]
pub struct Comparison {
    /// Of the raw cost of one run.
    pub total_change: f64,
    /// The largest significant rise first.
    pub functions: Vec<Change>,
    pub samples_before: u64,
    pub samples_after: u64,
    /// The smallest rise that any function could have shown.
    pub smallest_visible_change: Option<f64>,
    /// Whether a side has no slices of time or runs to take its noise from.
    pub assumes_independence: bool,
    /// The least that the total can have risen by.
    #[serde(skip)]
    total_low: f64,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub name: String,
    /// `None` for a new function.
    pub change: Option<f64>,
    pub low: Option<f64>,
    pub high: Option<f64>,
    pub significant: bool,
    pub share_before: f64,
    pub share_after: f64,
    /// For a new function, the least that its share can be.
    #[serde(skip)]
    share_low: f64,
}

/// A change as the logarithm of a ratio.
struct Estimate {
    log: f64,
    noise: Noise,
}

/// What each side's costs are measured against.
type Yardsticks = [Costs; 2];

fn estimate(sides: &[Side; 2], own: [&Costs; 2], against: Option<&Yardsticks>) -> Estimate {
    let several_runs = sides.iter().all(|side| side.runs() > 1);
    let [before, after] = [0, 1].map(|index| {
        let (side, yardstick) = (&sides[index], against.map(|both| &both[index]));
        let per = yardstick.map_or(side.runs() as f64, Costs::total);
        ((own[index].total() / per).ln(), Noise::of(side, own[index], yardstick, several_runs))
    });
    let share = (0..2).map(|index| own[index].total() / sides[index].all.total() / 2.0).sum();
    let noise = before.1 + after.1;
    let noise = if several_runs { noise } else { noise + Noise::of_drift(share) };
    Estimate { log: after.0 - before.0, noise }
}

struct Test<'a> {
    sides: &'a [Side; 2],
    /// The chance of a false alarm for one function.
    level: f64,
    /// The functions that count as unchanged, and their summed costs. `None` compares raw cost.
    reference: Option<(Vec<bool>, Yardsticks)>,
}

impl Test<'_> {
    fn own(&self, function: usize) -> [&Costs; 2] {
        self.sides.each_ref().map(|side| side.costs(function))
    }

    /// The reference without the function itself.
    fn others(&self, function: usize) -> Option<Yardsticks> {
        let (members, sums) = self.reference.as_ref()?;
        Some([0, 1].map(|index| {
            if members[function] {
                sums[index].minus(self.own(function)[index])
            } else {
                sums[index].clone()
            }
        }))
    }

    /// Takes the surest change out of the reference, again and again, so that one function's change
    /// is not seen as the opposite change in all the others.
    fn settle_reference(&mut self, tested: &[usize]) {
        for _ in 0..MAX_ELIMINATIONS {
            let Some((members, _)) = &self.reference else { return };
            let estimates = tested
                .iter()
                .filter(|it| members[**it])
                .map(|&it| (it, estimate(self.sides, self.own(it), self.others(it).as_ref())));
            // Of two functions that only have each other, the rise is the change.
            let sureness =
                |it: &Estimate| it.log.abs() / it.noise.variance.sqrt() + it.log.signum() * 1e-6;
            let surest = estimates
                .filter(|(_, it)| it.log.is_finite())
                .max_by(|a, b| sureness(&a.1).total_cmp(&sureness(&b.1)));
            let Some((function, _)) =
                surest.filter(|(_, it)| it.log.abs() > it.noise.margin(self.level))
            else {
                return;
            };
            let others = self.others(function);
            if let Some(((members, sums), others)) = self.reference.as_mut().zip(others) {
                (members[function], *sums) = (false, others);
            }
        }
    }

    /// Also returns the margin of the logarithm, where there is one.
    fn change(&self, function: usize, name: String) -> (Change, Option<f64>) {
        let (own, others) = (self.own(function), self.others(function));
        let [share_before, share_after] =
            [0, 1].map(|index| own[index].total() / self.sides[index].all.total());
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
        if let Some(present) = [1, 0].into_iter().find(|index| own[1 - index].total() == 0.0) {
            // The chance that all of its samples fell on one side by luck.
            let samples = 1.0 / Noise::of(&self.sides[present], own[present], None, false).variance;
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
        let Estimate { log, noise } = estimate(self.sides, own, others.as_ref());
        // With no other function to go by, nothing can be said.
        if !log.is_finite() {
            return (change, None);
        }
        let margin = noise.margin(self.level);
        let [low, middle, high] =
            [log - margin, log, log + margin].map(|it| Some(it.min(100.0).exp_m1()));
        (
            Change { change: middle, low, high, significant: log.abs() > margin, ..change },
            Some(margin),
        )
    }
}

impl Comparison {
    /// `None` if a side has no samples. `absolute` compares raw cost.
    pub fn of(
        before: &[Profile],
        after: &[Profile],
        options: &view::Options,
        absolute: bool,
    ) -> Option<Self> {
        let mut names = Interner::default();
        let sides = [before, after].map(|runs| Side::of(runs, options, &mut names));
        sides.iter().all(|side| side.all.total() > 0.0).then_some(())?;
        let names = names.into_list();
        let samples = |function| sides.iter().map(|side| side.costs(function).samples).sum::<f64>();
        let tested =
            Vec::from_iter((0..names.len()).filter(|it| samples(*it) >= MIN_TESTED_SAMPLES));

        // A function that is on one side only, and not by chance, says nothing of the typical change.
        let on_both = |function| sides.iter().all(|side| side.costs(function).total() > 0.0);
        let members = Vec::from_iter(
            (0..names.len()).map(|it| on_both(it) || samples(it) < MIN_TESTED_SAMPLES),
        );
        let outsiders = || (0..names.len()).filter(|it| !members[*it]);
        let sums = sides
            .each_ref()
            .map(|side| outsiders().fold(side.all.clone(), |sum, it| sum.minus(side.costs(it))));
        let level = FALSE_ALARMS / (tested.len() + usize::from(absolute)).max(1) as f64;
        let mut test =
            Test { sides: &sides, level, reference: (!absolute).then_some((members, sums)) };
        test.settle_reference(&tested);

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
        Some(Self {
            total_change: total.log.exp_m1(),
            total_low: (total.log - total.noise.margin(level)).exp_m1(),
            functions,
            samples_before: sides[0].all.samples.round() as u64,
            samples_after: sides[1].all.samples.round() as u64,
            smallest_visible_change: margins
                .into_iter()
                .flatten()
                .reduce(f64::min)
                .map(|it| it.min(100.0).exp_m1()),
            assumes_independence: sides.iter().any(|side| side.blocks() < 2),
        })
    }

    /// What has risen by more than `limit`, beyond noise.
    pub fn regressions(&self, limit: f64, with_total: bool) -> Vec<&str> {
        let over = |it: &&Change| {
            it.significant && it.low.filter(|_| it.change.is_some()).unwrap_or(it.share_low) > limit
        };
        let total = (with_total && self.total_low > limit).then_some("the total");
        self.functions.iter().filter(over).map(|it| it.name.as_str()).chain(total).collect()
    }

    /// How many samples a side would need to show a rise of `wanted`, where these are too few.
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

    /// Significant rises, then significant falls, then the rest by their share.
    fn rank(&self) -> (u8, f64) {
        match (self.significant, self.is_rise()) {
            (true, true) => (2, self.change.unwrap_or(1e50 * self.share_after)),
            (true, false) => (1, -self.change.unwrap_or(0.0)),
            (false, _) => (0, self.share_before + self.share_after),
        }
    }

    /// As in `+10.2%`, `new` or `gone`.
    pub fn in_words(&self) -> String {
        match self.change {
            None => "new".into(),
            Some(_) if self.share_after == 0.0 => "gone".into(),
            Some(change) => format!("{:+.1}%", change * 100.0),
        }
    }
}
