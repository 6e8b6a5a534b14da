//! Reads the machine code of a stored profile's module from a file of the same build.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, bail};
use bpfprof_profile::{Module, Segment, Unnamed};
use object::{Architecture, Object};

use super::protocol::{BinaryDescription, SymbolFrame};
use super::{Binary, DebugFileSearch, FileRequest, Image, stubs};

pub struct MachineCode {
    binary: Binary,
    search: DebugFileSearch,
}

impl MachineCode {
    /// A file with no build id is taken by its name, and the caller has to check it.
    /// `open` opens the candidate files, and `folders` is the number of `--debug-dir` folders.
    pub fn open(
        module: &Module,
        folders: usize,
        open: impl Fn(FileRequest) -> Result<File, Unnamed> + 'static,
    ) -> Result<Self> {
        let description = BinaryDescription {
            path: module.path.clone().into(),
            folders,
            ..BinaryDescription::default()
        };
        let search = DebugFileSearch::new(&description, open);
        let path = Path::new(&module.path);
        // A separate debug file has the section, and none of its bytes.
        let has_code =
            |image: &Image| image.section(".text").is_some_and(|text| !text.bytes().is_empty());
        let found = search
            .near(path)
            .filter(|file| file.build_id == module.build_id && has_code(file))
            .last();
        let Some(image) = found.or_else(|| search.by_build_id(&module.build_id, has_code)) else {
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
        Ok(Self { binary: Binary::of(Some(image), &description, &search), search })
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
