//! Judges a comparison against limits.

use super::{Change, Comparison};

/// A gate gives no verdict if either side has fewer samples than this.
pub const MIN_GATED_SAMPLES: u64 = 1000;
/// Without a least share, a gate passes once it has ruled out a rise in every function of this share. No number
/// of samples could do that for all functions.
const USUAL_CONCLUSIVE_SHARE: f64 = 0.05;

/// All are fractions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gate {
    /// The rise that a function may have, and the share that a new one may have.
    pub function_limit: Option<f64>,
    pub total_limit: Option<f64>,
    /// A function below this share on both sides is ignored.
    pub min_share: Option<f64>,
}

#[derive(Debug)]
pub enum Verdict<'a> {
    Passed,
    /// These surely rose past their limits.
    Failed(Rises<'a>),
    /// These may have.
    Undecided(Rises<'a>),
    TooFewSamples,
    /// No function has another to be judged against.
    NoReference,
}

#[derive(Debug)]
pub struct Rises<'a> {
    pub functions: Vec<&'a Change>,
    pub total: bool,
}

impl Rises<'_> {
    fn is_empty(&self) -> bool {
        self.functions.is_empty() && !self.total
    }
}

impl Gate {
    /// Returns the share from which a pass rules out a function's rise.
    pub fn conclusive_share(&self) -> f64 {
        self.min_share.unwrap_or(USUAL_CONCLUSIVE_SHARE)
    }

    pub fn judge<'a>(&self, comparison: &'a Comparison) -> Verdict<'a> {
        if comparison.samples_before.min(comparison.samples_after) < MIN_GATED_SAMPLES {
            return Verdict::TooFewSamples;
        }
        let above = |least: f64, bound: fn(&Change) -> f64| {
            let counts = |function: &&Change| {
                function.share_before.max(function.share_after) >= least
                    && self.function_limit.is_some_and(|limit| bound(function) > limit)
            };
            Vec::from_iter(comparison.functions.iter().filter(counts))
        };
        // Where raw costs are compared, the total counts as one more function.
        let as_function = self.function_limit.filter(|_| comparison.method.absolute);
        let is_over = |limit: Option<f64>, bound: f64| limit.is_some_and(|limit| bound > limit);
        let sure = Rises {
            functions: above(self.min_share.unwrap_or(0.0), Change::least_rise),
            total: is_over(self.total_limit, comparison.total_low)
                || is_over(as_function, comparison.total_low_as_function),
        };
        let possible = Rises {
            functions: above(self.conclusive_share(), Change::greatest_rise),
            total: is_over(self.total_limit.or(as_function), comparison.total_high),
        };
        if !sure.is_empty() {
            Verdict::Failed(sure)
        } else if self.function_limit.is_some() && comparison.smallest_visible_change.is_none() {
            Verdict::NoReference
        } else if !possible.is_empty() {
            Verdict::Undecided(possible)
        } else {
            Verdict::Passed
        }
    }
}

/// A new function's rise is its share.
impl Change {
    fn least_rise(&self) -> f64 {
        let low = self.low.filter(|_| self.change.is_some()).unwrap_or(self.share_low);
        if self.significant { low } else { 0.0 }
    }

    fn greatest_rise(&self) -> f64 {
        match self.change {
            Some(_) => self.high.unwrap_or(0.0),
            None => 2.0 * self.share_after - self.share_low,
        }
    }
}
