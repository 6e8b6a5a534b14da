//! The machine code in the jitdump file that a stored profile refers to, for `annotate`.

use std::fs::File;

use bpfprof_profile::Listing;

use super::reader::{self, ReadPosition};
use super::{JitSymbol, JitSymbolTable, names};
use crate::RuntimeId;

/// Reading stops once the symbols take this much memory.
const MAX_TABLE_BYTES: usize = 512 << 20;

pub struct StoredJitdump {
    file: File,
    /// The symbols whose machine code is in the file.
    with_code: Vec<JitSymbol>,
    table: JitSymbolTable,
}

impl StoredJitdump {
    /// Returns `None` unless `file` reads as the very jitdump file that had this id.
    pub fn read(file: File, id: &str) -> Option<Self> {
        let mut jitdump = Self { file, with_code: Vec::new(), table: JitSymbolTable::default() };
        let (mut position, mut listed_bytes) = (ReadPosition::default(), 0);
        while let Ok(batch) = reader::read_jitdump(&jitdump.file, position)
            && batch.position.jitdump_id == id
        {
            for symbol in batch.symbols {
                if !symbol.name.is_empty() && symbol.source != 0 {
                    listed_bytes += size_of::<JitSymbol>() + symbol.name.len();
                    jitdump.with_code.push(symbol.clone());
                }
                jitdump.table.add(symbol);
            }
            if !batch.has_more || jitdump.table.bytes + listed_bytes > MAX_TABLE_BYTES {
                return Some(jitdump);
            }
            position = batch.position;
        }
        None
    }

    /// Returns each compilation of the function, except those that the end of the file cuts short.
    pub fn listings(&self, full_name: &str) -> impl Iterator<Item = Listing> {
        self.with_code.iter().filter(move |symbol| symbol.name == full_name).filter_map(|symbol| {
            // A compilation whose code is cut off has no listing, and the others are still shown.
            let code = reader::bytes_at(&self.file, symbol.source, symbol.size).ok()?;
            let (full_name, inlined) = (symbol.name.clone(), Default::default());
            Some(Listing { address: symbol.start, full_name, code, inlined })
        })
    }

    /// Returns the short name of the last function that was at `address`.
    pub fn name_at(&self, address: u64) -> Option<String> {
        let symbol = self.table.get(self.table.find(address, u64::MAX)?);
        // A profile does not say which runtime wrote the file, so each of them is tried.
        Some(names::function(&symbol.name, RuntimeId::all()).name)
    }
}
