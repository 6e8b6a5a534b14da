//! Parses the jitdump format: a header, and then records that give code's time, name and bytes. The
//! input may end in the middle of a record, so that a growing file needs to be read only once.

use super::symbol::JitSymbol;

pub const HEADER_BYTES: usize = 40;
const MAGIC: u32 = 0x4a69_5444;
/// With this flag, the file's times count CPU cycles, which cannot be compared with samples' times.
const FLAG_ARCH_TIMESTAMP: u64 = 1;
const RECORD_HEADER_BYTES: usize = 16;
const JIT_CODE_LOAD: u32 = 0;
const JIT_CODE_MOVE: u32 = 1;
/// The offset of the function's name in a load record.
const LOAD_NAME_OFFSET: usize = 56;

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub struct JitdumpHeader {
    /// The file offset of the first record.
    pub first_record: u64,
    /// The writer's pid and the file's creation time, which tell it from any other file of its name.
    pub id: String,
    has_monotonic_times: bool,
}

impl JitdumpHeader {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        if u32_at(bytes, 0)? != MAGIC {
            return None;
        }
        Some(Self {
            first_record: u32_at(bytes, 8)?.max(HEADER_BYTES as u32).into(),
            id: format!("{:08x}{:016x}", u32_at(bytes, 20)?, u64_at(bytes, 24)?),
            has_monotonic_times: u64_at(bytes, 32)? & FLAG_ARCH_TIMESTAMP == 0,
        })
    }

    /// Parses the records in `bytes`, which were read at `file_offset`. Also returns the file offset
    /// of the next record, which lies beyond `bytes` if the last record's machine code does.
    pub fn symbols(&self, bytes: &[u8], file_offset: u64) -> (Vec<JitSymbol>, u64) {
        let (mut symbols, mut position) = (Vec::new(), 0);
        while let Some(rest) = bytes.get(position..)
            && let Some(size) = u32_at(rest, 4).map(|size| size as usize)
            && size >= RECORD_HEADER_BYTES
        {
            let record = &rest[..size.min(rest.len())];
            let symbol = self.symbol(record, size, file_offset + position as u64);
            if symbol.is_none() && record.len() < size.min(64 << 10) {
                break;
            }
            symbols.extend(symbol);
            position += size;
        }
        (symbols, file_offset + position as u64)
    }

    fn symbol(&self, record: &[u8], record_size: usize, file_offset: u64) -> Option<JitSymbol> {
        let since = if self.has_monotonic_times { u64_at(record, 8)? } else { 0 };
        match u32_at(record, 0)? {
            JIT_CODE_LOAD => {
                let name = record.get(LOAD_NAME_OFFSET..)?;
                let length =
                    name.iter().position(|byte| *byte == 0).filter(|length| *length > 0)?;
                let symbol =
                    JitSymbol::new(u64_at(record, 32)?, u64_at(record, 40)?, &name[..length])?;
                let code_offset = LOAD_NAME_OFFSET + length + 1;
                let has_code = symbol.size <= (record_size - code_offset) as u64;
                let source = if has_code { file_offset + code_offset as u64 } else { 0 };
                Some(JitSymbol { since, source, ..symbol })
            }
            JIT_CODE_MOVE => {
                let symbol = JitSymbol::new(u64_at(record, 40)?, u64_at(record, 48)?, b"")?;
                Some(JitSymbol { since, source: u64_at(record, 32)?, ..symbol })
            }
            _ => None,
        }
    }
}
