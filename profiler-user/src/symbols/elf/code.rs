//! The machine code of a stored profile's file, from a copy of that very build.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use object::{Architecture, Object};

use super::{Binary, Image, Search, stubs};
use crate::os::files::{Root, locate};
use crate::profile::{Module, Segment};
use crate::symbols::files::{Candidates, Folders};
use crate::symbols::protocol::{Frame, Question};

pub struct Code {
    binary: Binary,
    search: Search,
}

impl Code {
    /// A file with no build id is taken by its name, and the caller has to check it.
    pub fn open(module: &Module, debug_dirs: &[PathBuf]) -> Result<Self> {
        let question = Question {
            path: module.path.clone().into(),
            folders: debug_dirs.len(),
            ..Question::default()
        };
        let root = Some(Arc::new(Root(locate("/")?)));
        let candidates =
            Candidates { binary: None, root, folders: Folders::new(debug_dirs.to_vec()) };
        let search = Search::new(&question, move |wanted| candidates.open(wanted));
        let path = Path::new(&module.path);
        // A separate debug file has the section, and none of its bytes.
        let has_code =
            |image: &Image| image.section(".text").is_some_and(|it| !it.bytes().is_empty());
        let found =
            search.near(path).filter(|it| it.build_id == module.build_id && has_code(it)).last();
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
        Ok(Self { binary: Binary::of(Some(image), &question, &search), search })
    }

    pub fn architecture(&self) -> Option<Architecture> {
        Some(self.binary.image.as_ref()?.elf()?.architecture())
    }

    pub fn address_of(&self, file_offset: u64) -> Option<u64> {
        Segment::linked_address(&self.binary.segments, file_offset)
    }

    /// The start and the bytes of the function, or the part of one, that holds the address.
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
        let extent = extent.or_else(in_go).filter(|it| it.contains(&address))?;
        let bytes = self
            .binary
            .image
            .as_ref()?
            .bytes
            .get(Segment::file_offset(&self.binary.segments, extent.start)? as usize..)?;
        Some((extent.start, bytes.get(..(extent.end - extent.start) as usize)?))
    }

    /// Innermost first.
    pub fn frames(&mut self, address: u64) -> Vec<Frame> {
        let offset = Vec::from_iter(Segment::file_offset(&self.binary.segments, address));
        self.binary.answer(&offset, &self.search).frames.pop().unwrap_or_default()
    }

    /// The function whose address the dynamic linker puts at `slot`.
    pub fn name_in_slot(&self, slot: u64) -> Option<String> {
        self.binary.callee(stubs::in_slot(&self.binary.image.as_ref()?.elf()?, slot)?)
    }
}
