//! The options that keep only some stacks, or some of the time.

use std::borrow::Cow;
use std::time::Duration;

use anyhow::{Result, ensure};
use bpfprof_profile::view::FoldedStacks;
use bpfprof_profile::{Profile, Value, merge, view};
use regex::Regex;

use super::wait_options::WaitOptions;
use super::{UsageError, duration};

#[derive(Clone, Default, clap::Args)]
pub struct FilterOptions {
    /// Keep only the stacks in which a frame matches (repeatable)
    #[arg(long, value_name = "REGEX")]
    focus: Vec<Regex>,
    /// Drop the stacks in which a frame matches (repeatable)
    #[arg(long, value_name = "REGEX")]
    ignore: Vec<Regex>,
    /// Keep the time from T on: an offset from the start (10s), or a date and time
    #[arg(long, value_name = "T", value_parser = TimeBound::parse)]
    from: Option<TimeBound>,
    /// Keep the time up to T
    #[arg(long, value_name = "T", value_parser = TimeBound::parse)]
    to: Option<TimeBound>,
    #[command(flatten)]
    pub waits: WaitOptions,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum TimeBound {
    Offset(Duration),
    At(jiff::Timestamp),
}

impl TimeBound {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let local = || {
            text.parse::<jiff::civil::DateTime>()
                .ok()?
                .to_zoned_datetime(jiff::tz::TimeZone::system())
                .ok()
        };
        let at = || text.parse().ok().or_else(|| Some(local()?.timestamp())).map(Self::At);
        (duration::offset(text).ok().map(Self::Offset).or_else(at))
            .ok_or("write an offset such as 10s, or a time such as 2026-03-01T03:00 or 2026-03-01T03:00:00Z")
    }

    /// Returns the nanoseconds from `start`, which is a Unix time, to this moment.
    fn after(self, start: i64) -> i128 {
        match self {
            Self::Offset(offset) => offset.as_nanos() as i128,
            Self::At(time) => time.as_nanosecond() - i128::from(start),
        }
    }
}

impl FilterOptions {
    /// Refuses a range of time that is empty for every profile.
    pub fn check(&self) -> Result<()> {
        let is_empty = match self.from.zip(self.to) {
            Some((TimeBound::Offset(from), TimeBound::Offset(to))) => from >= to,
            Some((TimeBound::At(from), TimeBound::At(to))) => from >= to,
            _ => false,
        };
        ensure!(!is_empty, UsageError("--from is not before --to\n  swap them".into()));
        self.waits.check()
    }

    pub fn has_offsets(&self) -> bool {
        [self.from, self.to].iter().any(|moment| matches!(moment, Some(TimeBound::Offset(_))))
    }

    /// Returns the range of time to keep, in nanoseconds from `start`.
    pub fn range(&self, start: i64) -> std::ops::Range<i128> {
        let from = self.from.map_or(0, |from| from.after(start));
        from..self.to.map_or(i128::MAX, |to| to.after(start)).max(from)
    }

    /// Returns the profile with only the rows that pass. Patterns are matched against the frames
    /// that `options` would show before `--hide`. A time slice is kept if its middle is in the range,
    /// and a single wait is cut down to its part in it.
    pub fn apply<'a>(&self, profile: &'a Profile, options: &view::ViewOptions) -> Cow<'a, Profile> {
        let has_patterns = !(self.focus.is_empty() && self.ignore.is_empty());
        if !has_patterns && self.from.or(self.to).is_none() && self.waits.given().is_none() {
            return Cow::Borrowed(profile);
        }
        let range = self.range(profile.recording.start_unix_nanoseconds);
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
                && focused.as_ref().is_none_or(|rows| rows[index])
                && ignored.as_ref().is_none_or(|rows| !rows[index])
        });
        if self.from.or(self.to).is_some() {
            let [from, to] =
                [range.start, range.end].map(|time| time.clamp(0, u64::MAX.into()) as u64);
            kept.clip_waits(&(from..to));
            let slices = profile.rows.iter().map(|row| row.slice.end());
            let end = slices.fold(profile.recording.duration_nanoseconds, u64::max);
            let covered = (range.end.min(end.into()) - range.start.max(0)).max(0) as u64;
            let recording = &mut kept.recording;
            recording.duration_nanoseconds = recording.duration_nanoseconds.min(covered);
            (recording.handlers, recording.throttled_seconds) = (None, None);
        }
        Cow::Owned(kept)
    }
}

#[test]
fn a_moment_is_an_offset_or_a_time() {
    assert_eq!(TimeBound::parse("0"), Ok(TimeBound::Offset(Duration::ZERO)));
    assert_eq!(
        TimeBound::parse("1970-01-01T02:00:10+02:00"),
        Ok(TimeBound::At(jiff::Timestamp::from_second(10).unwrap()))
    );
    assert!(
        matches!(TimeBound::parse("2026-03-01 03:00"), Ok(TimeBound::At(_)))
            && TimeBound::parse("yesterday").is_err()
    );
}
