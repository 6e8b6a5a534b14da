//! Parses lengths of time on the command line.

use std::time::Duration;

const UNITS: [(&str, f64); 8] = [
    ("us", 1e-6),
    ("µs", 1e-6),
    ("ms", 0.001),
    ("s", 1.0),
    ("m", 60.0),
    ("h", 3600.0),
    ("d", 86_400.0),
    ("", 1.0),
];
const MAX_SECONDS: f64 = 3650.0 * 86_400.0;

/// Parses a length of time that may be zero.
pub fn offset(text: &str) -> Result<Duration, &'static str> {
    let unit_starts = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_starts);
    let scale = UNITS.iter().find(|(name, _)| *name == unit).map(|(_, scale)| scale);
    match number.parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale) {
        Some(seconds) if seconds <= MAX_SECONDS => Ok(Duration::from_secs_f64(seconds)),
        Some(_) => Err("the most is 3650d"),
        None => Err("write a time such as 30, 30s, 500ms, 1.5m or 1h"),
    }
}

pub fn positive(text: &str) -> Result<Duration, &'static str> {
    Some(offset(text)?)
        .filter(|length| !length.is_zero())
        .ok_or("it must be more than zero, as in 30s")
}

#[test]
fn every_documented_spelling_parses_and_nothing_odd_does() {
    let milliseconds =
        ["30", "30s", "500ms", "1.5m", "1h", ".5"].map(|text| positive(text).unwrap().as_millis());
    assert_eq!(milliseconds, [30_000, 30_000, 500, 90_000, 3_600_000, 500]);
    for bad in
        ["", "0", "0s", "-1", "s", "1x", "1e9", "inf", "NaN", "1..2", "1 s", &"9".repeat(400)]
    {
        assert!(positive(bad).is_err(), "{bad}");
    }
}
