//! Reads the machine code of a stored profile's module from a file of the same build.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use bpfprof_profile::feedback::{Instruction, SymbolOffset};
use bpfprof_profile::{Location, Module, Profile, Segment};
use object::{Architecture, Object, ObjectSymbol, SymbolKind};
use rustc_hash::FxHashMap;

use super::positions::Discriminators;
use super::protocol::{BinaryDescription, SymbolFrame};
use super::{Binary, DebugFileSearch, Image, stubs};

pub struct MachineCode {
    binary: Binary,
    search: DebugFileSearch,
}

impl MachineCode {
    /// A file with no build id is taken by its name, and the caller has to [check](Self::check_against) it.
    pub fn open(module: &Module, search: DebugFileSearch) -> Result<Self> {
        let path = Path::new(&module.path);
        let Some(image) = search.with_code(&module.build_id) else {
            let (wanted, fix) = (
                &module.build_id,
                "give --debug-dir a folder that holds that build; a container's files are under /proc/PID/root",
            );
            match search.in_root(path) {
                Some(other) => bail!(
                    "{} is another build ({}) than the one that was sampled ({wanted})\n  {fix}",
                    module.path,
                    other.build_id
                ),
                None => bail!("cannot find {}, build {wanted}\n  {fix}", module.path),
            }
        };
        Ok(Self { binary: Binary::of(Some(image), &BinaryDescription::default(), &search), search })
    }

    /// Fails unless every name and line that the profile has of a module is the same in this file.
    pub fn check_against(&mut self, profile: &Profile, module: &Module) -> Result<()> {
        let is_own =
            |location: &&Location| location.module.is_some_and(|id| profile.modules[id] == *module);
        for location in profile.locations.iter().filter(is_own) {
            let (Some(innermost), Some(outermost)) =
                (location.lines.first(), location.lines.last())
            else {
                continue;
            };
            let frames =
                self.address_of(location.offset).map(|at| self.frames(at)).unwrap_or_default();
            ensure!(
                frames.last().is_some_and(
                    |frame| frame.full_name == profile.functions[outermost.function].full_name
                ) && frames[0].line == innermost.number,
                "{} has no build id, and its functions are not where the sampled ones were\n  give --debug-dir a folder that holds the build that ran",
                module.path
            );
        }
        Ok(())
    }

    /// Returns the symbol and the source of the instruction at each offset of the file.
    pub fn instructions(&self, file_offsets: impl Iterator<Item = u64>) -> Vec<Instruction> {
        let (symbols, mut discriminators) = (self.function_symbols(), Discriminators::default());
        let instruction = |address: u64| {
            let symbol =
                symbols[..symbols.partition_point(|(extent, _)| extent.start <= address)].last();
            let symbol = symbol.filter(|(extent, _)| extent.contains(&address));
            // An instruction whose DWARF is damaged has no source, and the caller counts those.
            let sources =
                self.binary.dwarf.as_ref().and_then(|dwarf| {
                    dwarf.positions(address, &self.search, &mut discriminators).ok()
                });
            Instruction {
                symbol: symbol.map(|(extent, start)| SymbolOffset {
                    offset: address - extent.start,
                    ..start.clone()
                }),
                sources: sources.unwrap_or_default(),
            }
        };
        file_offsets.map(|offset| self.address_of(offset).unwrap_or(0)).map(instruction).collect()
    }

    /// Returns the extent and the start of each function in `.symtab`, in the order of their addresses.
    fn function_symbols(&self) -> Vec<(Range<u64>, SymbolOffset)> {
        let Some(elf) = self.binary.image.as_ref().and_then(Image::elf) else { return Vec::new() };
        let mut symbols = Vec::from_iter(elf.symbols().filter(|symbol| symbol.is_definition()));
        symbols.sort_by_key(ObjectSymbol::address);
        let mut local_counts = FxHashMap::<String, usize>::default();
        let function = |symbol: &object::Symbol<'_, '_>| {
            let name = symbol.name().ok()?;
            let local_number = symbol.is_local().then(|| {
                *local_counts.entry(name.into()).and_modify(|count| *count += 1).or_insert(1)
            });
            let extent = symbol.address()..symbol.address().checked_add(symbol.size())?;
            (symbol.kind() == SymbolKind::Text && !extent.is_empty())
                .then(|| (extent, SymbolOffset { name: name.into(), local_number, offset: 0 }))
        };
        symbols.iter().filter_map(function).collect()
    }

    pub fn architecture(&self) -> Option<Architecture> {
        Some(self.binary.image.as_ref()?.elf()?.architecture())
    }

    pub fn address_of(&self, file_offset: u64) -> Option<u64> {
        Segment::linked_address(&self.binary.segments, file_offset)
    }

    /// Returns the start and the bytes of the function, or the part of one, that holds the address.
    /// It is `None` if neither a symbol nor an unwind rule covers the address, which `annotate` reports.
    pub fn body(&self, address: u64) -> Option<(u64, &[u8])> {
        let in_go = || {
            let table = self.binary.go.as_ref()?.table()?;
            let function = table.function(
                table.index_at(address.checked_sub(table.text_start)?.try_into().ok()?),
            )?;
            let start = table.text_start.checked_add(function.entry.into())?;
            Some(start..start.checked_add(function.size.into())?)
        };
        let extent =
            self.binary.symbols.iter().find_map(|table| Some(table.with_extent(address)?.1));
        let extent = extent.or_else(in_go).filter(|extent| extent.contains(&address));
        let extent = extent.or_else(|| self.binary.function_at(address))?;
        let bytes = self
            .binary
            .image
            .as_ref()?
            .bytes
            .get(Segment::file_offset(&self.binary.segments, extent.start)? as usize..)?;
        Some((extent.start, bytes.get(..(extent.end - extent.start) as usize)?))
    }

    /// Returns the frames at a linked address, innermost first.
    pub fn frames(&mut self, address: u64) -> Vec<SymbolFrame> {
        let offset = Vec::from_iter(Segment::file_offset(&self.binary.segments, address));
        self.binary.symbolize(&offset, &self.search).frames.pop().unwrap_or_default()
    }

    /// Returns the function whose address the dynamic linker puts into the GOT slot at `slot`.
    pub fn name_in_slot(&self, slot: u64) -> Option<String> {
        self.binary.callee(stubs::in_slot(&self.binary.image.as_ref()?.elf()?, slot)?)
    }
}
