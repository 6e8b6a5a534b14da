//! Text for people, from numbers and from names that strangers chose.

/// Longer names are cut. Real ones reach a few thousand bytes in template-heavy C++.
pub const MAX_NAME_BYTES: usize = 8192;
/// A longer cell does not widen its column.
const MAX_COLUMN: usize = 64;

/// Whether a terminal, an XML parser or a line reader would act on it.
fn acts(c: char) -> bool {
    c.is_control()
        // Line separators, overrides of the writing direction, and what XML forbids.
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// The same JSON, with escapes for what [`printable`] would leave out. JSON has them for ASCII's.
pub fn inert_json(json: &str) -> String {
    let inert = |c| if c > '~' && acts(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    json.chars().map(inert).collect()
}

/// `text` without anything that [`acts`].
pub fn printable(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
    if kept.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return kept.to_owned();
    }
    kept.chars().map(|c| if acts(c) { '?' } else { c }).collect()
}

/// A name as one frame of a folded stack: never empty, and without the separator.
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

/// A fixed-size kernel string.
pub fn until_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// With thousands separators.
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

/// The share that `part` is of `whole`, unless that is zero.
pub fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// To one decimal, and never rounded to all or to nothing.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent > 0.0 && percent < 0.05 => "<0.1%".to_owned(),
        percent if (99.95..100.0).contains(&percent) => ">99.9%".to_owned(),
        percent => format!("{percent:.1}%"),
    }
}

/// The lines of a table. Numbers are aligned right.
pub fn columns(rows: &[Vec<String>], is_number: impl Fn(usize) -> bool) -> Vec<String> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|it| it.chars().count()).max()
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
