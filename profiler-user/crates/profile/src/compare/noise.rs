//! Estimates the variance of the logarithm of a cost, or of a ratio of costs.

use std::ops::Range;

use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

use super::side::{BlockCosts, Side};

/// From this many degrees of freedom on, Student's distribution is taken to be the normal one.
const MANY_DEGREES: f64 = 2000.0;

/// The share of the total that moves from function to function between runs, which the time slices
/// of one run cannot show. Sixteen runs of one program on a quiet VM showed up to 0.0003.
const DRIFT: f64 = 0.0005;

#[derive(Clone, Copy)]
pub struct Noise {
    pub variance: f64,
    /// The denominator of the Welch-Satterthwaite equation: the sum of each estimated part of the
    /// variance, squared, over its degrees of freedom.
    variance_uncertainty: f64,
}

impl std::ops::Add for Noise {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            variance: self.variance + other.variance,
            variance_uncertainty: self.variance_uncertainty + other.variance_uncertainty,
        }
    }
}

impl Noise {
    pub fn independent(samples: f64) -> Self {
        Self { variance: 1.0 / samples, variance_uncertainty: 0.0 }
    }

    /// Returns the noise that [`DRIFT`] adds to the change in a function with this share, when each
    /// side has only one run.
    pub fn of_drift(share: f64) -> Self {
        Self { variance: 2.0 * (DRIFT / share).powi(2), variance_uncertainty: 0.0 }
    }

    fn estimated(variance: f64, groups: usize) -> Self {
        Self { variance, variance_uncertainty: variance * variance / (groups - 1) as f64 }
    }

    /// Returns the noise of `self_cost`, as a ratio to `baseline` if there is one. The result is
    /// never less than the noise of independent samples.
    pub fn of(
        side: &Side,
        self_cost: &BlockCosts,
        baseline: Option<&BlockCosts>,
        use_runs: bool,
    ) -> Self {
        let floor = Self::independent(self_cost.samples)
            + Self::independent(baseline.map_or(f64::INFINITY, |baseline| baseline.samples));
        let blocks = (0..side.blocks()).map(|block| block..block + 1);
        let within = variance_between(blocks, self_cost, Some(baseline.unwrap_or(&side.all)));
        let within =
            if within > floor.variance { Self::estimated(within, side.blocks()) } else { floor };
        if !use_runs {
            return within;
        }
        // The variance between runs replaces that between time slices. It includes drift, and it
        // does not mistake a program's phases for noise.
        match variance_between(side.run_blocks.iter().cloned(), self_cost, baseline) {
            runs if runs > within.variance => {
                within + Self::estimated(runs - within.variance, side.runs())
            }
            runs if runs > floor.variance => {
                floor + Self::estimated(runs - floor.variance, side.runs())
            }
            _ => floor,
        }
    }

    /// Returns half the width of the confidence interval at the significance level `level`.
    pub fn margin(self, level: f64) -> f64 {
        let degrees = self.variance * self.variance / self.variance_uncertainty;
        let quantile = match StudentsT::new(0.0, 1.0, degrees) {
            Ok(student) if degrees < MANY_DEGREES => student.inverse_cdf(1.0 - level / 2.0),
            _ => Normal::standard().inverse_cdf(1.0 - level / 2.0),
        };
        quantile * self.variance.sqrt()
    }
}

/// Estimates the variance of the logarithm of a cost from how much groups of time blocks differ.
fn variance_between(
    groups: impl ExactSizeIterator<Item = Range<usize>>,
    self_cost: &BlockCosts,
    baseline: Option<&BlockCosts>,
) -> f64 {
    let count = groups.len() as f64;
    let (self_total, baseline_total) = (self_cost.total(), baseline.map_or(0.0, BlockCosts::total));
    let sum = |costs: &BlockCosts, blocks: &Range<usize>| {
        blocks.clone().filter_map(|block| costs.by_block.get(block)).sum::<f64>()
    };
    let expected = |blocks: &Range<usize>| {
        baseline.map_or(1.0 / count, |baseline| sum(baseline, blocks) / baseline_total)
    };
    let squares: f64 = groups
        .map(|blocks| (sum(self_cost, &blocks) / self_total - expected(&blocks)).powi(2))
        .sum();
    if count > 1.0 { squares * count / (count - 1.0) } else { 0.0 }
}
