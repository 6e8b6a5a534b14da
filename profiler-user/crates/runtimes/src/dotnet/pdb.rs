//! Reads the lines of a method from a portable PDB.

use profiler_ebpf::unwind::Memory;

use super::metadata::{Compressed, DOCUMENT, METHOD_DEBUG_INFORMATION, Metadata};
use crate::script::member;

/// Only this much of a PDB is read.
pub const MAX_PDB_BYTES: u64 = 24 << 20;
const MAX_PATH_PARTS: usize = 128;

pub struct Pdb {
    bytes: Vec<u8>,
    metadata: Metadata,
}

/// A file whose offsets serve as addresses.
struct FileMemory<'a>(&'a [u8]);

impl Memory for FileMemory<'_> {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(self.0.get(address.try_into().ok()?..)?.get(..into.len())?);
        Some(())
    }
}

impl Pdb {
    /// Returns `None` unless the bytes are a portable PDB with this id.
    pub fn new(bytes: Vec<u8>, id: [u8; 16]) -> Option<Self> {
        let metadata = Metadata::read(0, &mut FileMemory(&bytes))?;
        (member(&mut FileMemory(&bytes), metadata.pdb_id, 0u64) == Some(id))
            .then_some(Self { bytes, metadata })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Returns a method's file, and each offset in its IL at which a statement starts, with its line. That is 0 for the
    /// compiler's own code, and for a statement of another file.
    pub fn lines(&self, method: u32) -> Option<(String, Vec<[u32; 2]>)> {
        let (metadata, memory) = (&self.metadata, &mut FileMemory(&self.bytes));
        let [document, points] =
            [0, 1].map(|column| metadata.cell(METHOD_DEBUG_INFORMATION, method, column, memory));
        let points = metadata.blob(points?, memory)?;
        let mut numbers = Compressed(&points);
        let _local_signature = numbers.unsigned()?;
        let own = document.filter(|row| *row != 0).or_else(|| numbers.unsigned())?;
        let (mut lines, mut document, mut offset, mut line) = (Vec::new(), own, 0u32, None::<u32>);
        while let Some(step) = numbers.unsigned() {
            if step == 0 && !lines.is_empty() {
                document = numbers.unsigned()?;
                continue;
            }
            offset = offset.saturating_add(step);
            let is_hidden = [numbers.unsigned()?, numbers.unsigned()?] == [0, 0];
            if !is_hidden {
                line = Some(match line {
                    Some(last) => last.wrapping_add_signed(numbers.signed()?),
                    None => numbers.unsigned()?,
                });
                let _column = numbers.unsigned()?;
            }
            lines.push([offset, line.filter(|_| !is_hidden && document == own).unwrap_or(0)]);
        }
        // A path has its separator, and then the blob of each of its parts.
        let name = metadata.blob(metadata.cell(DOCUMENT, own, 0, memory)?, memory)?;
        let (separator, parts) = name.split_first()?;
        let mut parts = Compressed(parts);
        let part = |offset| metadata.blob(offset, memory).filter(|part| part.len() <= 255);
        let parts = Vec::from_iter(
            std::iter::from_fn(|| parts.unsigned()).take(MAX_PATH_PARTS).map_while(part),
        );
        Some((String::from_utf8_lossy(&parts.join(separator)).into_owned(), lines))
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(bpfprof_profile::example::seeded())]

    #[test]
    fn damaged_tables_give_no_panic(rows in [0..4u32, 0..4], rest in proptest::collection::vec(0..6u8, 64..256)) {
        let streams = [&b"BSJB\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x02\0"[..], b"\x30\0\0\0\xff\0\0\0#~\0\0", b"\x60\0\0\0\xff\0\0\0#Blob\0\0\0"];
        let tables = [0, 3 << 48, 0u64];
        let bytes = [&streams.concat(), bytemuck::cast_slice(&tables), bytemuck::cast_slice(&rows), &rest].concat();
        let id = *bytes.first_chunk().unwrap();
        let pdb = Pdb::new(bytes, id).unwrap();
        for (_, lines) in (0..5).filter_map(|method| pdb.lines(method)) {
            proptest::prop_assert!(lines.is_sorted_by_key(|[offset, _]| *offset));
        }
    }
}
