//! What a runtime says about one piece of its code. It stands alone, so that the fuzzer can build it.

/// No function is larger. An entry that says so is damaged.
const MAX_CODE_BYTES: u64 = 256 << 20;
pub const MAX_NAME_BYTES: usize = 8192;

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Entry {
    pub start: u64,
    pub size: u64,
    /// Empty for code that was moved here, from the address in `source`.
    pub name: String,
    /// From when on it holds, on `CLOCK_MONOTONIC`; 0 if the runtime does not say.
    pub since: u64,
    /// Where a jitdump file has its bytes, or 0.
    pub source: u64,
}

impl Entry {
    pub fn new(start: u64, size: u64, name: &[u8]) -> Option<Self> {
        let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into_owned();
        start.checked_add(size).filter(|_| (1..=MAX_CODE_BYTES).contains(&size))?;
        Some(Self { start, size, name, ..Self::default() })
    }
}
