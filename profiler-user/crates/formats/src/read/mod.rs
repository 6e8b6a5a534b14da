//! Reads whatever kind of profile some bytes are, gzipped or not.

mod budget;
mod folded;
mod pprof;

use std::borrow::Cow;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use bpfprof_profile::Profile;
use flate2::read::MultiGzDecoder;

use budget::Budget;

/// The most frames in one stack.
const MAX_DEPTH: usize = 65_536;
/// The largest input that is read, before and after unpacking.
pub const MAX_BYTES: u64 = 1 << 30;

/// `memory` is the most that the process can get. An error with a second line has its own fix there.
pub fn profile(bytes: &[u8], memory: u64) -> Result<Profile> {
    let is_packed = bytes.starts_with(&[0x1f, 0x8b]);
    let mut budget = Budget::new(bytes.len(), is_packed, memory);
    let plain: Cow<[u8]> =
        if is_packed { unpack(bytes, &mut budget)?.into() } else { bytes.into() };
    if let Some(profile) = pprof::read(&plain, &mut budget)? {
        return Ok(profile);
    }
    // A pprof file has a NUL early, and so have most other binary files.
    ensure!(
        !encoding_rs::UTF_8.decode(&plain[..plain.len().min(4096)]).0.contains('\0'),
        "it is not a pprof profile or folded stacks, or is damaged"
    );
    folded::read(encoding_rs::UTF_8.decode(&plain).0.as_bytes(), &mut budget)
}

fn unpack(bytes: &[u8], budget: &mut Budget) -> Result<Vec<u8>> {
    // gzip's trailer has the size, so most bombs are refused unopened. A file that was cut short has
    // any number there, so it is believed only if it means packing as tight as a bomb's.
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
