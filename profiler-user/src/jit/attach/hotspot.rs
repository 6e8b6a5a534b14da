//! Reads a HotSpot JVM's flags from its memory, by the tables that it exports for debuggers. Its
//! command line would not do: flags also come from variables, files and the program that embeds it.
//! Runs only in the worker.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bpfprof_binary::Image;
use bpfprof_profile::Segment;
use bpfprof_profile::text::until_nul;
use object::{Object, ObjectSymbol};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

const MAX_ENTRIES: u64 = 4096;

/// All are false for what is not HotSpot.
#[derive(Default, Serialize, Deserialize)]
pub struct Flags {
    pub can_list_code: bool,
    pub allows_attach: bool,
    pub handles_signals: bool,
}

/// The process has `library`'s `file_offset` at `address`.
pub fn flags(memory: File, library: File, file_offset: u64, address: u64) -> Option<Flags> {
    let library = Image::of(library)?;
    // A mapping starts with its page, which may be a little before its segment.
    let holds_offset = |it: &Segment| file_offset < it.file_offset.saturating_add(it.size);
    let Segment { file_offset: start, linked_address, .. } =
        library.segments().into_iter().find(holds_offset)?;
    let bias = address.wrapping_sub(linked_address.wrapping_add(file_offset).wrapping_sub(start));
    let all = Memory { file: memory, library: &library, bias }.flags()?;
    Some(Flags {
        can_list_code: all.contains_key("DumpPerfMapAtExit"),
        allows_attach: all.get("DisableAttachMechanism") == Some(&false),
        handles_signals: all.get("ReduceSignalUsage") == Some(&false),
    })
}

struct Memory<'a> {
    file: File,
    library: &'a Image,
    /// From the library's linked addresses to the process's.
    bias: u64,
}

impl Memory<'_> {
    fn bytes<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.file.read_at(&mut bytes, address).ok()? > 0).then_some(bytes)
    }

    fn word(&self, base: u64, offset: u64) -> Option<u64> {
        self.bytes(base.wrapping_add(offset)).map(u64::from_ne_bytes)
    }

    /// The string that a member points at.
    fn text(&self, base: u64, offset: u64) -> Option<String> {
        Some(until_nul(&self.bytes::<64>(self.word(base, offset)?)?))
    }

    fn variable(&self, name: &str) -> Option<u64> {
        let elf = self.library.elf()?;
        self.word(self.bias, elf.dynamic_symbols().find(|it| it.name() == Ok(name))?.address())
    }

    /// The addresses of the entries about `JVMFlag`, in the table of `Struct`s or of `Type`s.
    fn about_flags(&self, table: &str) -> Option<Vec<u64>> {
        let [first, stride, name] = ["s", "EntryArrayStride", "EntryTypeNameOffset"]
            .map(|part| self.variable(&format!("gHotSpotVM{table}{part}")));
        let (first, stride, name) = (first?, stride?, name?);
        let entries = (0..MAX_ENTRIES).map(|index| first.wrapping_add(index.wrapping_mul(stride)));
        let named = entries.map_while(|entry| Some((entry, self.text(entry, name)?)));
        Some(named.filter(|(_, name)| name == "JVMFlag").map(|(entry, _)| entry).collect())
    }

    /// Each flag's first byte, which for a switch is all of it.
    fn flags(&self) -> Option<FxHashMap<String, bool>> {
        let size = self.word(
            *self.about_flags("Type")?.first()?,
            self.variable("gHotSpotVMTypeEntrySizeOffset")?,
        )?;
        let fields = self.about_flags("Struct")?;
        let in_entry = |part: &str| self.variable(&format!("gHotSpotVMStructEntry{part}Offset"));
        let field = |name: &str, part: &str| {
            let names = in_entry("FieldName")?;
            let entry = fields.iter().find(|it| self.text(**it, names).as_deref() == Some(name))?;
            self.word(*entry, in_entry(part)?)
        };
        let (name, value) = (field("_name", "Offset")?, field("_addr", "Offset")?);
        let first = self.word(field("flags", "Address")?, 0)?;
        let count = self.word(field("numFlags", "Address")?, 0)?.min(MAX_ENTRIES);
        let flag = |index: u64| {
            let flag = first.wrapping_add(index.wrapping_mul(size));
            Some((self.text(flag, name)?, self.bytes(self.word(flag, value)?)? != [0]))
        };
        Some((0..count).filter_map(flag).collect())
    }
}
