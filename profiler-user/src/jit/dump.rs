//! The jitdump format: a header, and records of code with its time, its name and its bytes. This
//! takes any stretch of whole and partial records, so that a growing file is read once.

use super::entry::Entry;

pub const HEADER_BYTES: usize = 40;
const MAGIC: u32 = 0x4a69_5444;
/// Its times count CPU cycles, which we cannot place.
const ARCH_TIMESTAMP: u64 = 1;
const RECORD_HEADER_BYTES: usize = 16;
const LOAD: u32 = 0;
const MOVE: u32 = 1;
const LOAD_NAME: usize = 56;

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn long(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub struct Header {
    pub first_record: u64,
    /// Tells this file from any other of the same name.
    pub id: String,
    has_times: bool,
}

impl Header {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        (word(bytes, 0)? == MAGIC).then_some(())?;
        Some(Self {
            first_record: word(bytes, 8)?.max(HEADER_BYTES as u32).into(),
            id: format!("{:08x}{:016x}", word(bytes, 20)?, long(bytes, 24)?),
            has_times: long(bytes, 32)? & ARCH_TIMESTAMP == 0,
        })
    }

    /// The entries in `bytes`, which start at `offset` of the file, and where the next record is.
    /// That is past `bytes` if the last one's code is.
    pub fn entries(&self, bytes: &[u8], offset: u64) -> (Vec<Entry>, u64) {
        let (mut entries, mut at) = (Vec::new(), 0);
        while let Some(rest) = bytes.get(at..)
            && let Some(size) = word(rest, 4).map(|it| it as usize)
            && size >= RECORD_HEADER_BYTES
        {
            let record = &rest[..size.min(rest.len())];
            let entry = self.entry(record, size, offset + at as u64);
            if entry.is_none() && record.len() < size.min(64 << 10) {
                break;
            }
            entries.extend(entry);
            at += size;
        }
        (entries, offset + at as u64)
    }

    fn entry(&self, record: &[u8], record_size: usize, offset: u64) -> Option<Entry> {
        let since = if self.has_times { long(record, 8)? } else { 0 };
        match word(record, 0)? {
            LOAD => {
                let name = record.get(LOAD_NAME..)?;
                let name = &name[..name.iter().position(|byte| *byte == 0).filter(|it| *it > 0)?];
                let entry = Entry::new(long(record, 32)?, long(record, 40)?, name)?;
                let code = LOAD_NAME + name.len() + 1;
                let has_code = entry.size <= (record_size - code) as u64;
                Some(Entry {
                    since,
                    source: if has_code { offset + code as u64 } else { 0 },
                    ..entry
                })
            }
            MOVE => {
                let entry = Entry::new(long(record, 40)?, long(record, 48)?, b"")?;
                Some(Entry { since, source: long(record, 32)?, ..entry })
            }
            _ => None,
        }
    }
}
