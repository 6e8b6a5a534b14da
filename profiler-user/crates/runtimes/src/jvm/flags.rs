//! Reads a HotSpot JVM's flags from its memory, through the `gHotSpotVM*` tables that it exports for
//! debuggers. The command line is not enough, because flags also come from variables, from files and
//! from a program that embeds the JVM.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bpfprof_binary::Image;
use bpfprof_profile::text::until_nul;
use object::{Object, ObjectSymbol};

use crate::attach::RuntimeFlags;

/// No more entries than this are read from any one table.
const MAX_ENTRIES: u64 = 4096;

/// Returns whether each flag's first byte is set, which for a boolean flag is its value. Returns
/// `None` if the process is not HotSpot or its memory cannot be read, and then it is not signalled.
pub fn read(memory: &File, library: &Image, load_bias: u64) -> Option<RuntimeFlags> {
    let jvm = JvmMemory { memory, library, load_bias };
    let size_offset = jvm.variable("gHotSpotVMTypeEntrySizeOffset")?;
    let flag_size = jvm.word(*jvm.entries_about_flags("Type")?.first()?, size_offset)?;
    let fields = jvm.entries_about_flags("Struct")?;
    let column_offset =
        |column: &str| jvm.variable(&format!("gHotSpotVMStructEntry{column}Offset"));
    let field = |name: &str, column: &str| {
        let name_offset = column_offset("FieldName")?;
        let has_name = |entry: &&u64| jvm.text(**entry, name_offset).as_deref() == Some(name);
        jvm.word(*fields.iter().find(has_name)?, column_offset(column)?)
    };
    let (name_offset, value_offset) = (field("_name", "Offset")?, field("_addr", "Offset")?);
    let first_flag = jvm.word(field("flags", "Address")?, 0)?;
    let count = jvm.word(field("numFlags", "Address")?, 0)?.min(MAX_ENTRIES);
    let read_flag = |index: u64| {
        let flag = first_flag.wrapping_add(index.wrapping_mul(flag_size));
        Some((jvm.text(flag, name_offset)?, jvm.bytes(jvm.word(flag, value_offset)?)? != [0]))
    };
    Some((0..count).filter_map(read_flag).collect())
}

struct JvmMemory<'a> {
    memory: &'a File,
    library: &'a Image,
    load_bias: u64,
}

impl JvmMemory<'_> {
    /// Reads up to `N` bytes. Fewer are enough, since a string may end just before an unmapped page.
    fn bytes<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        matches!(self.memory.read_at(&mut bytes, address), Ok(1..)).then_some(bytes)
    }

    fn word(&self, base: u64, offset: u64) -> Option<u64> {
        self.bytes(base.wrapping_add(offset)).map(u64::from_ne_bytes)
    }

    /// Reads the string that the pointer at `base + offset` points to.
    fn text(&self, base: u64, offset: u64) -> Option<String> {
        Some(until_nul(&self.bytes::<64>(self.word(base, offset)?)?))
    }

    /// Reads a variable that `libjvm.so` exports.
    fn variable(&self, name: &str) -> Option<u64> {
        let elf = self.library.elf()?;
        let symbol = elf.dynamic_symbols().find(|symbol| symbol.name() == Ok(name))?;
        self.word(self.load_bias, symbol.address())
    }

    /// Returns the addresses of the entries that describe `JVMFlag`. `table` is `Struct` for the
    /// table of fields, or `Type` for the table of types.
    fn entries_about_flags(&self, table: &str) -> Option<Vec<u64>> {
        let [first, stride, name_offset] = ["s", "EntryArrayStride", "EntryTypeNameOffset"]
            .map(|suffix| self.variable(&format!("gHotSpotVM{table}{suffix}")));
        let (first, stride, name_offset) = (first?, stride?, name_offset?);
        let entries = (0..MAX_ENTRIES).map(|index| first.wrapping_add(index.wrapping_mul(stride)));
        let named = entries.map_while(|entry| Some((entry, self.text(entry, name_offset)?)));
        Some(named.filter(|(_, name)| name == "JVMFlag").map(|(entry, _)| entry).collect())
    }
}
