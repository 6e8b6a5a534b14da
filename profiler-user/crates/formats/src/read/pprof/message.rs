//! Decodes a pprof message within a budget. Its samples, which are most of it, are decoded one at a time.

use anyhow::{Result, ensure};
use prost::Message as _;
use prost::encoding::{DecodeContext, decode_key, skip_field};

use crate::pprof::proto;
use crate::read::budget::{MemoryBudget, RECORD_BYTES};

/// The most samples, locations, functions and strings together.
const MAX_RECORDS: usize = 16_000_000;
/// The size limit of one encoded sample. Two of its bytes can decode to a label of 32 bytes. The
/// deepest stack fits several times.
const MAX_SAMPLE_BYTES: usize = 1 << 20;
/// One byte of any other record decodes to at most this many bytes.
const DECODED_BYTES: usize = 8;
const SAMPLES: u32 = 2;
const STRINGS: u32 = 6;

pub struct Message<'a> {
    /// The whole message, except for its samples.
    pub head: proto::Profile,
    bytes: &'a [u8],
}

/// Returns each protobuf field's tag and its bytes, including the key. An item is `None` where the
/// bytes are not a valid field.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = Option<(u32, &[u8])>> {
    std::iter::from_fn(move || {
        let start = Some(rest).filter(|rest| !rest.is_empty())?;
        let key = decode_key(&mut rest).ok();
        let key = key.filter(|(tag, kind)| {
            skip_field(*kind, *tag, &mut rest, DecodeContext::default()).is_ok()
        });
        Some(key.map(|(tag, _)| (tag, &start[..start.len() - rest.len()])))
    })
}

impl<'a> Message<'a> {
    /// Returns `None` if the bytes are not a pprof message.
    pub fn decode(bytes: &'a [u8], budget: &mut MemoryBudget) -> Result<Option<Self>> {
        let (mut needed, mut largest_sample) = (0, 0);
        for (count, field) in fields(bytes).enumerate() {
            let Some((tag, field)) = field else { return Ok(None) };
            ensure!(count < MAX_RECORDS, "it has more than the limit of 16 million records");
            needed += RECORD_BYTES;
            match tag {
                SAMPLES => largest_sample = largest_sample.max(field.len()),
                STRINGS => needed += field.len(),
                _ => needed += DECODED_BYTES * field.len(),
            }
        }
        ensure!(largest_sample <= MAX_SAMPLE_BYTES, "a sample is larger than the limit of 1 MiB");
        budget.spend(needed)?;
        let mut head = proto::Profile::default();
        let mut others = fields(bytes).map_while(|field| field).filter(|(tag, _)| *tag != SAMPLES);
        let is_profile = others.all(|(_, field)| head.merge(field).is_ok())
            && !head.sample_types.is_empty()
            && head.strings.first().is_some_and(Vec::is_empty);
        Ok(is_profile.then_some(Self { head, bytes }))
    }

    /// Decodes the samples one at a time. An item is `None` for a damaged sample, which the caller
    /// reports.
    pub fn samples(&self) -> impl Iterator<Item = Option<proto::Sample>> {
        let samples =
            fields(self.bytes).map_while(|field| field).filter(|(tag, _)| *tag == SAMPLES);
        samples.map(|(_, mut field)| {
            decode_key(&mut field).ok()?;
            proto::Sample::decode_length_delimited(field).ok()
        })
    }
}
