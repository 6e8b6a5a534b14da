//! The options of `diff`'s gate, and the line and the exit status that it ends with.

use bpfprof_profile::compare::{Change, Comparison, Gate, MIN_GATED_SAMPLES, Rises, Verdict};
use bpfprof_profile::text::{count, percent, printable};

const FAILED: u8 = 3;
const INCONCLUSIVE: u8 = 4;
const MAX_NAMED_FUNCTIONS: usize = 5;

#[derive(clap::Args)]
#[command(next_help_heading = "The gate")]
pub struct GateOptions {
    /// Exit 3 if a function surely rose by more than this many percent
    #[arg(long, value_name = "PCT", value_parser = fraction, group = "limits")]
    pub fail_above: Option<f64>,
    /// Exit 3 if the total surely rose by more than this many percent
    #[arg(long, value_name = "PCT", value_parser = fraction, group = "limits")]
    fail_total_above: Option<f64>,
    /// Have --fail-above ignore the functions below this share on both sides
    #[arg(long, value_name = "PCT", value_parser = fraction, requires = "fail_above")]
    min_share: Option<f64>,
    /// Exit 4 if the samples can neither show nor rule out a rise of the limit's size
    #[arg(long, requires = "limits")]
    strict: bool,
}

pub fn fraction(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse::<f64>().ok();
    number
        .filter(|percentage| percentage.is_finite() && *percentage >= 0.0)
        .map(|percentage| percentage / 100.0)
        .ok_or("write a percentage, as in 5 or 5%")
}

pub struct Outcome {
    /// It starts with `passed`, `failed` or `inconclusive`.
    pub line: String,
    pub status: u8,
}

impl GateOptions {
    fn gate(&self) -> Gate {
        let Self { fail_above, fail_total_above, min_share, .. } = *self;
        Gate { function_limit: fail_above, total_limit: fail_total_above, min_share }
    }

    /// Returns `None` if no limit was given.
    pub fn judge(&self, comparison: &Comparison) -> Option<Outcome> {
        let limit = self.fail_above.or(self.fail_total_above)?;
        let inconclusive = |why: String, usual: u8| {
            (format!("inconclusive: {why}"), if self.strict { INCONCLUSIVE } else { usual })
        };
        let (line, status) = match self.gate().judge(comparison) {
            Verdict::Passed => (format!("passed: {}", self.describe_pass()), 0),
            Verdict::Failed(rises) => {
                (format!("failed: {}", self.describe(&rises, comparison, "rose")), FAILED)
            }
            Verdict::Undecided(rises) => {
                let doubts = self.describe(&rises, comparison, "may have risen");
                let or = if rises.functions.is_empty() { "" } else { ", or raise --min-share" };
                inconclusive(format!("{doubts}; record more runs or longer ones{or}"), 0)
            }
            Verdict::TooFewSamples => {
                let needed =
                    comparison.samples_needed(limit).filter(|needed| *needed > MIN_GATED_SAMPLES);
                let why = format!(
                    "{} samples on a side are too few; record at least {}{}: for longer, or with a higher -F",
                    comparison.samples_before.min(comparison.samples_after),
                    count(MIN_GATED_SAMPLES),
                    needed.map_or(String::new(), |needed| format!(
                        ", and about {} to show a change of that size",
                        count(needed)
                    ))
                );
                inconclusive(why, 1)
            }
            Verdict::NoReference => inconclusive(
                "no function has another to be judged against; add --absolute, or filter less"
                    .into(),
                1,
            ),
        };
        Some(Outcome { line: printable(&line), status })
    }

    fn describe_pass(&self) -> String {
        let share = percent(self.gate().conclusive_share());
        let functions = self.fail_above.map(|limit| {
            format!(
                "no function with a share of {share} or more rose by more than {}",
                percent(limit)
            )
        });
        let total = self
            .fail_total_above
            .map(|limit| format!("the total did not rise by more than {}", percent(limit)));
        Vec::from_iter(functions.into_iter().chain(total)).join(", and ")
    }

    fn describe(&self, rises: &Rises, comparison: &Comparison, verb: &str) -> String {
        let name = |function: &&Change| format!("{} ({})", function.name, function.in_words());
        let mut names = Vec::from_iter(rises.functions.iter().take(MAX_NAMED_FUNCTIONS).map(name));
        if let more @ 1.. = rises.functions.len() - names.len() {
            names.push(format!("and {more} more"));
        }
        let functions = self
            .fail_above
            .filter(|_| !names.is_empty())
            .map(|limit| format!("{} {verb} by more than {}", names.join(", "), percent(limit)));
        let total =
            self.fail_total_above.or(self.fail_above).filter(|_| rises.total).map(|limit| {
                let change = comparison.total_change * 100.0;
                format!("the total ({change:+.1}%) {verb} by more than {}", percent(limit))
            });
        Vec::from_iter(functions.into_iter().chain(total)).join("; ")
    }

    /// A program that is slower everywhere has no function that stands out, so this is easily missed.
    pub fn warn_of_ungated_total(&self, comparison: &Comparison) -> Option<String> {
        let is_gated = self.fail_total_above.is_some()
            || self.fail_above.is_some() && comparison.method.absolute;
        (!is_gated && comparison.total_low > self.fail_above.unwrap_or(0.0)).then(|| {
            format!(
                "The total rose by {}. If both sides did the same work, the program or the machine got slower; --fail-total-above gates that.",
                percent(comparison.total_change)
            )
        })
    }
}
