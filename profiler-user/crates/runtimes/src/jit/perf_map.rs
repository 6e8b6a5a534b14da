//! Parses `/tmp/perf-PID.map`. Each line has a start and a size in hex, and then a name.

use super::symbol::JitSymbol;

/// Returns the symbols of all well-formed lines. Code whose line is malformed stays unsymbolized,
/// and the summary counts it as such.
pub fn parse(text: &[u8]) -> Vec<JitSymbol> {
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    text.split(|byte| *byte == b'\n').filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<JitSymbol> {
    // If the file was emptied and its writer kept its old offset, the line begins with zero bytes.
    let line = line.rsplit(|byte| *byte == 0).find(|part| !part.is_empty())?;
    let (start, rest) = split_hex(line)?;
    let (size, name) = split_hex(rest)?;
    JitSymbol::new(start, size, Some(name.trim_ascii()).filter(|name| !name.is_empty())?)
}

/// Splits off a leading hex number. Returns `None` if the text does not begin with one.
fn split_hex(text: &[u8]) -> Option<(u64, &[u8])> {
    let text = text.trim_ascii_start();
    let (word, rest) = text.split_at(text.iter().position(u8::is_ascii_whitespace)?);
    let digits = word.strip_prefix(b"0x").or(word.strip_prefix(b"0X")).unwrap_or(word);
    Some((u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?, rest))
}
