//! What changed between two sets of profiles, and how sure that is. `docs/comparing.md` has the method.

mod gate;
mod noise;
mod one_sided;
mod side;
mod significance;
#[cfg(test)]
mod tests;

use serde::Serialize;

use super::{Interner, Profile, view};
pub use gate::{Gate, MIN_GATED_SAMPLES, Rises, Verdict};
pub use one_sided::ProcessShare;
use side::Side;
use significance::{FALSE_POSITIVE_RATE, MIN_TESTED_SAMPLES, SignificanceTest, estimate};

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
