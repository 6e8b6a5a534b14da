//! How far the logarithm of a cost, or of a ratio of costs, may be off by chance.

use std::ops::Range;

use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

use super::side::{Costs, Side};

/// From here on, Student's distribution is the normal one for our purposes.
const MANY_DEGREES: f64 = 2000.0;

/// How much of the total moves from function to function between runs, unseen by any one run's
/// slices. Sixteen runs of one program on a quiet VM showed up to 0.0003.
const DRIFT: f64 = 0.0005;

#[derive(Clone, Copy)]
pub struct Noise {
    pub variance: f64,
    /// Each estimated part of the variance, squared, over its degrees of freedom.
    doubt: f64,
}

impl std::ops::Add for Noise {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { variance: self.variance + other.variance, doubt: self.doubt + other.doubt }
    }
}

impl Noise {
    pub fn independent(samples: f64) -> Self {
        Self { variance: 1.0 / samples, doubt: 0.0 }
    }

    /// Of a change in a function that has this share, with one run on a side.
    pub fn of_drift(share: f64) -> Self {
        Self { variance: 2.0 * (DRIFT / share).powi(2), doubt: 0.0 }
    }

    fn estimated(variance: f64, groups: usize) -> Self {
        Self { variance, doubt: variance * variance / (groups - 1) as f64 }
    }

    /// Of `own`, as a ratio to `yardstick` if there is one. It is never taken to be less than that
    /// of independent samples.
    pub fn of(side: &Side, own: &Costs, yardstick: Option<&Costs>, use_runs: bool) -> Self {
        let floor = Self::independent(own.samples)
            + Self::independent(yardstick.map_or(f64::INFINITY, |it| it.samples));
        let blocks = (0..side.blocks()).map(|block| block..block + 1);
        let within = between(blocks, own, Some(yardstick.unwrap_or(&side.all)));
        let within =
            if within > floor.variance { Self::estimated(within, side.blocks()) } else { floor };
        if !use_runs {
            return within;
        }
        // Runs also show what slices cannot, and that a program's phases are no noise.
        match between(side.run_blocks.iter().cloned(), own, yardstick) {
            runs if runs > within.variance => {
                within + Self::estimated(runs - within.variance, side.runs())
            }
            runs if runs > floor.variance => {
                floor + Self::estimated(runs - floor.variance, side.runs())
            }
            _ => floor,
        }
    }

    /// Half the width of the interval that misses the truth with chance `level`.
    pub fn margin(self, level: f64) -> f64 {
        let degrees = self.variance * self.variance / self.doubt;
        let quantile = match StudentsT::new(0.0, 1.0, degrees) {
            Ok(student) if degrees < MANY_DEGREES => student.inverse_cdf(1.0 - level / 2.0),
            _ => Normal::standard().inverse_cdf(1.0 - level / 2.0),
        };
        quantile * self.variance.sqrt()
    }
}

/// The variance of the logarithm, going by how much groups of blocks differ.
fn between(
    groups: impl ExactSizeIterator<Item = Range<usize>>,
    own: &Costs,
    yardstick: Option<&Costs>,
) -> f64 {
    let count = groups.len() as f64;
    let (own_total, yardstick_total) = (own.total(), yardstick.map_or(0.0, Costs::total));
    let sum = |costs: &Costs, blocks: &Range<usize>| {
        blocks.clone().filter_map(|it| costs.by_block.get(it)).sum::<f64>()
    };
    let expected = |blocks: &Range<usize>| {
        yardstick.map_or(1.0 / count, |it| sum(it, blocks) / yardstick_total)
    };
    let squares: f64 =
        groups.map(|blocks| (sum(own, &blocks) / own_total - expected(&blocks)).powi(2)).sum();
    if count > 1.0 { squares * count / (count - 1.0) } else { 0.0 }
}
