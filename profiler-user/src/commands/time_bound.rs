//! The moments that `--from` and `--to` take.

use std::ops::Range;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};

use super::duration;

/// A time of day that is this little after a recording's end still means that day.
const NANOSECONDS_OF_GRACE: i128 = 3_600_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeBound {
    Offset(Duration),
    BeforeEnd(Duration),
    At(Timestamp),
    OfDay(civil::Time),
}

impl TimeBound {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let local =
            || text.parse::<civil::DateTime>().ok()?.to_zoned_datetime(TimeZone::system()).ok();
        let at = || text.parse().ok().or_else(|| Some(local()?.timestamp())).map(Self::At);
        let before_end = || duration::offset(text.strip_prefix('-')?).ok().map(Self::BeforeEnd);
        let of_day = || text.parse().ok().map(Self::OfDay);
        (duration::offset(text).ok().map(Self::Offset).or_else(before_end).or_else(at).or_else(of_day))
            .ok_or("write an offset such as 10s or -5m, or a time such as 03:00, 2026-03-01T03:00 or 2026-03-01T03:00:00Z")
    }
}

/// Returns the range between two moments, in nanoseconds from `start`, which is the Unix time at which a recording of
/// this `length` began. A time of day is its last occurrence in the recording, or else the nearest one.
pub fn range(
    from: Option<TimeBound>,
    to: Option<TimeBound>,
    start: i64,
    length: u64,
    zone: &TimeZone,
) -> Range<i128> {
    let (start, length) = (i128::from(start), i128::from(length));
    // Returns the occurrences of a time of day just before and just after an offset.
    let around = |time: civil::Time, offset: i128| {
        let date =
            Timestamp::from_nanosecond(start + offset).ok()?.to_zoned_datetime(zone.clone()).date();
        let days = [date.yesterday().ok()?, date, date.tomorrow().ok()?];
        let zoned = days
            .iter()
            .filter_map(|day| day.to_datetime(time).to_zoned_datetime(zone.clone()).ok());
        let all = Vec::from_iter(zoned.map(|each| each.timestamp().as_nanosecond() - start));
        let next = all.iter().position(|each| *each > offset)?;
        Some((*all.get(next.checked_sub(1)?)?, all[next]))
    };
    let offset_of = |bound, after: Option<i128>| match (bound, after) {
        (TimeBound::Offset(offset), _) => Some(offset.as_nanos() as i128),
        (TimeBound::BeforeEnd(offset), _) => Some(length - offset.as_nanos() as i128),
        (TimeBound::At(time), _) => Some(time.as_nanosecond() - start),
        (TimeBound::OfDay(time), Some(after)) => around(time, after).map(|(_, next)| next),
        (TimeBound::OfDay(time), None) => around(time, length + NANOSECONDS_OF_GRACE)
            .map(|(last, next)| if -last > next - length { next } else { last }),
    };
    let first = from.and_then(|from| offset_of(from, None));
    let after = first.filter(|_| matches!(from, Some(TimeBound::OfDay(_))));
    let (first, last) = (first.unwrap_or(0), to.and_then(|to| offset_of(to, after)));
    first..last.unwrap_or(i128::MAX).max(first)
}

#[test]
fn a_moment_is_an_offset_or_a_time() {
    assert_eq!(TimeBound::parse("0"), Ok(TimeBound::Offset(Duration::ZERO)));
    assert_eq!(
        TimeBound::parse("1970-01-01T02:00:10+02:00"),
        Ok(TimeBound::At(Timestamp::from_second(10).unwrap()))
    );
    assert!(
        matches!(TimeBound::parse("2026-03-01 03:00"), Ok(TimeBound::At(_)))
            && TimeBound::parse("yesterday").is_err()
    );
}

#[test]
fn a_time_of_day_is_the_last_one_in_the_recording() {
    const HOUR: i64 = 3_600_000_000_000;
    // The recording starts at 22:00.
    let hours = |from, to, length: i64| {
        let [from, to] = [from, to].map(|text| TimeBound::parse(text).ok());
        let range = range(from, to, 22 * HOUR, (length * HOUR) as u64, &TimeZone::UTC);
        [range.start, range.end].map(|time| (time / i128::from(HOUR)).min(99))
    };
    assert_eq!(hours("23:00", "01:00", 4), [1, 3]);
    assert_eq!(hours("23:00", "05:00", 26), [25, 31]);
    assert_eq!(hours("21:00", "", 4), [-1, 99]);
    assert_eq!(hours("", "05:00", 4), [0, 7]);
    assert_eq!(hours("-3h", "-1h", 4), [1, 3]);
}
