//! One piece of JIT code, as its runtime describes it. The fuzz target includes this file by path,
//! so it imports nothing from this crate.

/// No real function is larger than this, so a symbol that claims more is damaged.
const MAX_CODE_BYTES: u64 = 256 << 20;
const MAX_NAME_BYTES: usize = 8192;

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct JitSymbol {
    pub start: u64,
    pub size: u64,
    /// The name is empty for code that was moved here from the address in `source`.
    pub name: String,
    /// When the code appeared, on `CLOCK_MONOTONIC`, or 0 if the runtime does not say.
    pub since: u64,
    /// The offset of the machine code in a jitdump file, or 0 if the file does not have it.
    pub source: u64,
}

impl JitSymbol {
    /// Returns `None` if the size is zero or impossible.
    pub fn new(start: u64, size: u64, name: &[u8]) -> Option<Self> {
        if !(1..=MAX_CODE_BYTES).contains(&size) || start.checked_add(size).is_none() {
            return None;
        }
        let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into_owned();
        Some(Self { start, size, name, ..Self::default() })
    }
}
