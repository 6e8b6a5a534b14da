//! `/tmp/perf-PID.map`: lines of a start and a size in hex, and a name.

use super::entry::Entry;

/// A bad line costs that line.
pub fn parse(text: &[u8]) -> Vec<Entry> {
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    text.split(|byte| *byte == b'\n').filter_map(line).collect()
}

fn line(text: &[u8]) -> Option<Entry> {
    // A file that is written at an old offset after it was emptied starts with a hole.
    let (start, rest) = number(text.rsplit(|byte| *byte == 0).find(|part| !part.is_empty())?)?;
    let (size, name) = number(rest)?;
    Entry::new(start, size, Some(name.trim_ascii()).filter(|name| !name.is_empty())?)
}

fn number(text: &[u8]) -> Option<(u64, &[u8])> {
    let text = text.trim_ascii_start();
    let (word, rest) = text.split_at(text.iter().position(u8::is_ascii_whitespace)?);
    let digits = word.strip_prefix(b"0x").or(word.strip_prefix(b"0X")).unwrap_or(word);
    Some((u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?, rest))
}
