//! Reads a runtime's `layouts.txt`, which `cargo xtask layout` makes from the runtime's own headers.
//!
//! Each row has a version, and then `NAME=NUMBER` for each offset, size or flag of that version.

#[derive(Clone, Copy)]
pub struct Row {
    pub index: usize,
    text: &'static str,
}

/// Splits a version into its series and its patch number: `3.14.2t` into `3.14t` and 2.
fn split(version: &str) -> Option<(String, u32)> {
    let (series, rest) = version.rsplit_once('.')?;
    let suffix = rest.trim_start_matches(|character: char| character.is_ascii_digit());
    Some((format!("{series}{suffix}"), rest.strip_suffix(suffix)?.parse().ok()?))
}

impl Row {
    pub fn all(table: &'static str) -> impl Iterator<Item = Self> {
        let rows = table.lines().filter(|line| !line.starts_with('#'));
        rows.enumerate().map(|(index, text)| Self { index, text })
    }

    /// Returns the row of the latest release of the version's series that is not after it, or else that
    /// of the first.
    pub fn of(table: &'static str, version: &str) -> Option<Self> {
        let (series, patch) = split(version)?;
        let in_series = Self::all(table).filter_map(|row| {
            split(row.text.split(' ').next()?).filter(|(own, _)| *own == series).zip(Some(row))
        });
        let distance = |own: u32| (own > patch, own.abs_diff(patch));
        in_series.min_by_key(|((_, own), _)| distance(*own)).map(|(_, row)| row)
    }

    pub fn get(&self, name: &str) -> Option<u16> {
        let mut cells = self.text.split(' ');
        cells.find_map(|cell| cell.strip_prefix(name)?.strip_prefix('='))?.parse().ok()
    }
}

#[test]
fn a_version_gets_the_row_of_its_own_series_only() {
    let table = "# A comment.\n3.1.2 a=1 ab=2\n3.10.0 a=3\n3.10.6 a=4\n3.10.0t a=5\n";
    let found = |version| Row::of(table, version)?.get("a");
    let known = ["3.1.0", "3.1.9", "3.10.5", "3.10.6", "3.10.20", "3.10.7t"].map(found);
    assert_eq!(known, [1, 1, 3, 4, 4, 5].map(Some));
    assert_eq!(["3.11.0", "3.1.0t", "3.10.0rc1", "3", ""].map(found), [None; 5]);
}
