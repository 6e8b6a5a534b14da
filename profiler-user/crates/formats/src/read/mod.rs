//! Detects the format of a profile, gzipped or not, and reads it.

mod budget;
mod folded;
mod other_formats;
mod perf_script;
mod pprof;

use std::borrow::Cow;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use bpfprof_profile::Profile;
use flate2::read::MultiGzDecoder;

use budget::MemoryBudget;

/// The most frames in one stack.
const MAX_DEPTH: usize = 65_536;
/// The largest input that is read, before and after decompression.
pub const MAX_BYTES: u64 = 1 << 30;

/// Reads a profile. `memory` is the most that the process can get. If an error has a second line,
/// that line gives the fix.
pub fn profile(bytes: &[u8], memory: u64) -> Result<Profile> {
    profile_weighted_by(None, bytes, memory)
}

/// Like [`profile`]. Another tool's pprof profile gets the sample type of this name as its event.
pub fn profile_weighted_by(weight: Option<&str>, bytes: &[u8], memory: u64) -> Result<Profile> {
    let is_compressed = bytes.starts_with(&[0x1f, 0x8b]);
    let mut budget = MemoryBudget::new(bytes.len(), is_compressed, memory);
    let plain: Cow<[u8]> =
        if is_compressed { unpack(bytes, &mut budget)?.into() } else { bytes.into() };
    read_plain(weight, &plain, &mut budget)
        .map_err(|error| other_formats::refusal(&plain).unwrap_or(error))
}

fn read_plain(weight: Option<&str>, bytes: &[u8], budget: &mut MemoryBudget) -> Result<Profile> {
    if let Some(profile) = pprof::read(bytes, weight, budget)? {
        return Ok(profile);
    }
    // A NUL byte near the start means that the file is not text. Most binary files have one.
    ensure!(
        !encoding_rs::UTF_8.decode(&bytes[..bytes.len().min(4096)]).0.contains('\0'),
        "it is not a pprof profile or folded stacks, or is damaged"
    );
    let text = encoding_rs::UTF_8.decode(bytes).0;
    if perf_script::recognizes(&text) {
        perf_script::read(&text, budget)
    } else {
        folded::read(text.as_bytes(), budget)
    }
}

fn unpack(bytes: &[u8], budget: &mut MemoryBudget) -> Result<Vec<u8>> {
    // gzip's trailer has the decompressed size, so most decompression bombs are refused unopened. A
    // truncated file has an arbitrary number there, so the size is believed only if it implies a
    // bomb's compression ratio.
    let stated = bytes.last_chunk().map_or(0, |size| u64::from(u32::from_le_bytes(*size)));
    let is_believed = (500..=1100).contains(&(stated / bytes.len() as u64));
    let too_large = "it unpacks to more than the limit of 1 GiB";
    ensure!(!(is_believed && stated > MAX_BYTES), too_large);
    if is_believed && stated > budget.left() {
        budget.spend(stated as usize)?;
    }
    let mut plain = Vec::with_capacity(if is_believed { stated as usize } else { 0 });
    (MultiGzDecoder::new(bytes).take(MAX_BYTES.min(budget.left()) + 1).read_to_end(&mut plain))
        .context("its gzip data is damaged or cut short")?;
    ensure!(plain.len() as u64 <= MAX_BYTES, too_large);
    budget.spend(plain.len())?;
    Ok(plain)
}
