//! The options that keep only some stacks, or some of the time.

use std::borrow::Cow;

use anyhow::{Result, ensure};
use bpfprof_profile::view::FoldedStacks;
use bpfprof_profile::{Profile, Value, merge, view};
use regex::Regex;

use super::UsageError;
use super::label_options::LabelOptions;
use super::time_bound::{self, TimeBound};
use super::wait_options::WaitOptions;

#[derive(Clone, Default, clap::Args)]
pub struct FilterOptions {
    /// Keep only the stacks in which a frame matches (repeatable)
    #[arg(long, value_name = "REGEX")]
    focus: Vec<Regex>,
    /// Drop the stacks in which a frame matches (repeatable)
    #[arg(long, value_name = "REGEX")]
    ignore: Vec<Regex>,
    /// Keep the time from T on: an offset from the start (10s) or from the end (-5m), a time of day, or a date and time
    #[arg(long, value_name = "T", value_parser = TimeBound::parse, allow_hyphen_values = true)]
    from: Option<TimeBound>,
    /// Keep the time up to T
    #[arg(long, value_name = "T", value_parser = TimeBound::parse, allow_hyphen_values = true)]
    to: Option<TimeBound>,
    #[command(flatten)]
    pub labels: LabelOptions,
    #[command(flatten)]
    pub waits: WaitOptions,
}

impl FilterOptions {
    /// Refuses a range of time that is empty for every profile.
    pub fn check(&self) -> Result<()> {
        let is_empty = match self.from.zip(self.to) {
            Some((TimeBound::Offset(from), TimeBound::Offset(to))) => from >= to,
            Some((TimeBound::At(from), TimeBound::At(to))) => from >= to,
            Some((TimeBound::BeforeEnd(from), TimeBound::BeforeEnd(to))) => from <= to,
            _ => false,
        };
        ensure!(!is_empty, UsageError("--from is not before --to\n  swap them".into()));
        self.waits.check()
    }

    pub fn has_offsets(&self) -> bool {
        [self.from, self.to].iter().any(|moment| matches!(moment, Some(TimeBound::Offset(_))))
    }

    /// Returns the range of time to keep of a recording, in nanoseconds from its `start`, which is a Unix time.
    pub fn range(&self, start: i64, length: u64) -> std::ops::Range<i128> {
        time_bound::range(self.from, self.to, start, length, &jiff::tz::TimeZone::system())
    }

    /// Whether the range cannot be found without the recording's last interval.
    pub fn counts_from_end(&self) -> bool {
        [self.from, self.to].iter().any(|moment| matches!(moment, Some(TimeBound::BeforeEnd(_))))
    }

    /// Returns the profile with only the rows that pass. Patterns are matched against the frames
    /// that `options` would show before `--hide`. A time slice is kept if its middle is in the range,
    /// and a single wait is cut down to its part in it.
    pub fn apply<'a>(&self, profile: &'a Profile, options: &view::ViewOptions) -> Cow<'a, Profile> {
        let has_patterns = !(self.focus.is_empty() && self.ignore.is_empty());
        if !has_patterns
            && self.from.or(self.to).is_none()
            && self.waits.given().is_none()
            && self.labels.keys().next().is_none()
        {
            return Cow::Borrowed(profile);
        }
        let range = self.range(profile.recording.start_unix_nanoseconds, profile.end());
        let (frames, shown) = if has_patterns {
            FoldedStacks::by_row(
                profile,
                &view::ViewOptions { value: Value::Wall, hidden: Vec::new(), ..options.clone() },
            )
        } else {
            Default::default()
        };
        let any_matches = |patterns: &[Regex]| {
            let matching = Vec::from_iter(frames.iter().map(|frame| frame.matches(patterns)));
            Vec::from_iter(shown.iter().map(|row| {
                row.as_ref().is_some_and(|stack| stack.iter().any(|id| matching[id.index()]))
            }))
        };
        let [focused, ignored] = [&self.focus, &self.ignore]
            .map(|patterns| (!patterns.is_empty()).then(|| any_matches(patterns)));
        let mut indices = 0..;
        let mut kept = merge::keep(profile, |row| {
            let index = indices.next().unwrap_or_default();
            let [start, end] = [row.slice.start, row.slice.end()].map(i128::from);
            let is_in_range = match profile.is_single_wait(row) {
                true => start < range.end && (end > range.start || range.start <= 0),
                false => range.contains(&start.midpoint(end)),
            };
            is_in_range
                && self.waits.allows(profile, row)
                && self.labels.allows(profile, row, options.interrupts)
                && focused.as_ref().is_none_or(|rows| rows[index])
                && ignored.as_ref().is_none_or(|rows| !rows[index])
        });
        if self.from.or(self.to).is_some() {
            let [from, to] =
                [range.start, range.end].map(|time| time.clamp(0, u64::MAX.into()) as u64);
            kept.clip_waits(&(from..to));
            let end = profile.end();
            let covered = (range.end.min(end.into()) - range.start.max(0)).max(0) as u64;
            let recording = &mut kept.recording;
            recording.duration_nanoseconds = recording.duration_nanoseconds.min(covered);
            (recording.handlers, recording.throttled_seconds) = (None, None);
        }
        Cow::Owned(kept)
    }
}
