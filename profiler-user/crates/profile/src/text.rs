//! Formats numbers for people, and makes untrusted names safe to print.

/// Longer names are cut to this length. Real ones reach a few thousand bytes in template-heavy C++.
pub const MAX_NAME_BYTES: usize = 8192;
/// A table cell that is longer than this does not widen its column.
const MAX_COLUMN: usize = 64;

/// Whether a terminal, an XML parser or a line reader would treat the character as more than text.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        // These are the line separators, the overrides of the writing direction, and the characters
        // that XML forbids.
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Escapes the characters in `json` that [`printable`] would remove. A JSON writer has already
/// escaped those in ASCII.
pub fn inert_json(json: &str) -> String {
    let inert = |c| if c > '~' && is_unsafe(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    json.chars().map(inert).collect()
}

/// Cuts `text` to [`MAX_NAME_BYTES`], and replaces each character for which [`is_unsafe`] holds with `?`.
pub fn printable(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
    if kept.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return kept.to_owned();
    }
    kept.chars().map(|c| if is_unsafe(c) { '?' } else { c }).collect()
}

/// Makes a name fit to be one frame of a folded stack: never empty, and without the separator.
pub fn frame(name: &str) -> String {
    let mut name = printable(name);
    if name.contains(';') {
        name = name.replace(';', ":");
    }
    match name.trim() {
        "" => "[unknown]".to_owned(),
        // At the start of a line this would begin a comment.
        name if name.starts_with("# ") || name.starts_with("// ") => name.replacen(' ', "_", 1),
        name if ["#", "//"].contains(&name)
            || name.starts_with("##")
            || name.starts_with("///") =>
        {
            format!("_{name}")
        }
        trimmed if trimmed.len() == name.len() => name,
        trimmed => trimmed.to_owned(),
    }
}

/// Decodes a fixed-size string from the kernel, which ends at its first NUL byte.
pub fn until_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// Formats a number with thousands separators.
pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let mut text = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// Formats a length of time to three digits, in the unit that fits it.
pub fn time(nanoseconds: u64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let Some((size, unit)) =
        units.into_iter().find(|(size, _)| nanoseconds as f64 >= 0.9995 * size)
    else {
        return format!("{nanoseconds}ns");
    };
    three_digits(nanoseconds as f64 / size, unit)
}

#[test]
fn a_time_has_three_digits() {
    let times = [0, 999, 1_234, 999_600, 50_049_000, 99_960_000, 4_321_000_000_000].map(time);
    assert_eq!(times, ["0ns", "999ns", "1.23µs", "1.00ms", "50.0ms", "100ms", "4321s"]);
}

/// Formats an amount of memory to three digits, in the unit that fits it.
pub fn bytes(bytes: u64) -> String {
    let units = ["KiB", "MiB", "GiB", "TiB"]
        .into_iter()
        .zip(1..)
        .map(|(unit, power)| (1024f64.powi(power), unit));
    let fitting = units.take_while(|(size, _)| bytes as f64 >= 999.5 / 1024.0 * size).last();
    fitting
        .map_or_else(|| format!("{bytes}B"), |(size, unit)| three_digits(bytes as f64 / size, unit))
}

fn three_digits(number: f64, unit: &str) -> String {
    let decimals = [9.995, 99.95].iter().filter(|limit| number < **limit).count();
    format!("{number:.decimals$}{unit}")
}

#[test]
fn an_amount_of_memory_has_three_digits() {
    let amounts = [0, 999, 1000, 1536, 50 << 20, 1023 << 20, 5000 << 40].map(bytes);
    assert_eq!(amounts, ["0B", "999B", "0.98KiB", "1.50KiB", "50.0MiB", "1.00GiB", "5000TiB"]);
}

/// Returns the few of `known` that are most like a misspelt name, or that contain it.
pub fn nearest(name: &str, known: impl IntoIterator<Item = String>) -> Vec<String> {
    let likeness = |other: &str| {
        let is_comparable = other.len().max(name.len()) <= 256;
        let likeness =
            if is_comparable { strsim::normalized_damerau_levenshtein(name, other) } else { 0.0 };
        if other.contains(name) { 0.6 + 0.4 * likeness } else { likeness }
    };
    let mut near = Vec::from_iter(
        known
            .into_iter()
            .map(|other| (likeness(&other), other))
            .filter(|(likeness, _)| *likeness >= 0.5),
    );
    near.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    near.dedup();
    near.iter().take(5).map(|(_, other)| printable(other)).collect()
}

/// Returns `part` divided by `total`, or `None` if `total` is zero.
pub fn ratio(part: u64, total: u64) -> Option<f64> {
    (total > 0).then(|| part as f64 / total as f64)
}

/// Returns `part` as a percentage of `total`, which may be 0.
pub fn percent_of(part: u64, total: u64) -> String {
    percent(ratio(part, total).unwrap_or(0.0))
}

/// Formats a share as a percentage with one decimal. A share that is not exactly 0 or 1 is never
/// rounded to either.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent > 0.0 && percent < 0.05 => "<0.1%".to_owned(),
        percent if (99.95..100.0).contains(&percent) => ">99.9%".to_owned(),
        percent => format!("{percent:.1}%"),
    }
}

/// Returns the lines of a table. The columns for which `is_number` holds are aligned right.
pub fn columns(rows: &[Vec<String>], is_number: impl Fn(usize) -> bool) -> Vec<String> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths = Vec::from_iter((0..).map_while(width).map(|width| width.min(MAX_COLUMN)));
    let cell = |(column, (text, width)): (usize, (&String, &usize))| match is_number(column) {
        true => format!("{text:>width$}"),
        false => format!("{text:width$}"),
    };
    let line = |row: &Vec<String>| {
        Vec::from_iter(row.iter().zip(&widths).enumerate().map(cell)).join("  ")
    };
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::example::seeded;

    #[test]
    fn json_keeps_its_meaning_and_loses_its_effect_on_a_terminal() {
        let name = "é\u{1b}\u{9b}\u{202e}";
        let json = inert_json(&serde_json::to_string(name).unwrap());
        assert_eq!(printable(&json), json);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);
    }

    #[test]
    fn numbers_read_well() {
        assert_eq!([0, 999, 1000, 1_234_567].map(count), ["0", "999", "1,000", "1,234,567"]);
        let shares = [0.0, 0.0001, 0.256, 0.9999, 1.0].map(percent);
        assert_eq!(shares, ["0.0%", "<0.1%", "25.6%", ">99.9%", "100.0%"]);
    }

    #[test]
    fn a_name_is_one_frame() {
        assert_eq!(frame("hash<[u8; 32]>"), "hash<[u8: 32]>");
        assert_eq!(frame("a\nb\x1b[2J"), "a?b?[2J");
        assert_eq!(frame(" "), "[unknown]");
        assert_eq!(frame("# x"), "#_x");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_name_can_break_a_line(name in any::<Vec<char>>()) {
            let frame = frame(&name.into_iter().collect::<String>());
            prop_assert!(!frame.is_empty() && !frame.contains(|c: char| c == ';' || c.is_control()));
        }
    }
}
