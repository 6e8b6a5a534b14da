//! Reads whatever kind of profile some bytes are, gzipped or not.

use std::borrow::Cow;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;

use super::{folded, pprof};
use crate::profile::Profile;

/// The largest input that is read, before and after unpacking.
pub const MAX_BYTES: u64 = 1 << 30;

pub fn read(bytes: &[u8]) -> Result<Profile> {
    let plain = unpack(bytes)?;
    ensure!(!plain.is_empty(), "it is empty");
    if let Some(message) = pprof::decode(&plain)? {
        return pprof::read(&message);
    }
    // A pprof file has a NUL early, and so have most other binary files.
    ensure!(
        !plain[..plain.len().min(4096)].contains(&0),
        "it is not a pprof profile or folded stacks, or is damaged"
    );
    folded::read(&plain)
}

fn unpack(bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    if !bytes.starts_with(&[0x1f, 0x8b]) {
        return Ok(bytes.into());
    }
    // gzip's trailer has the size, so most bombs are refused unopened. A file that was cut short has
    // any number there, so it is believed only if it means packing as tight as a bomb's.
    let stated = bytes.last_chunk().map_or(0, |size| u64::from(u32::from_le_bytes(*size)));
    let is_believed = (500..=1100).contains(&(stated / bytes.len() as u64));
    let too_large = "it unpacks to more than the limit of 1 GiB";
    ensure!(!(is_believed && stated > MAX_BYTES), too_large);
    let mut plain = Vec::new();
    (MultiGzDecoder::new(bytes).take(MAX_BYTES + 1).read_to_end(&mut plain))
        .context("its gzip data is damaged or cut short")?;
    ensure!(plain.len() as u64 <= MAX_BYTES, too_large);
    Ok(plain.into())
}
