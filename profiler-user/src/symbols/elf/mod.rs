//! Names from one ELF file. Runs only in the worker.

mod symbol_table;

use std::os::fd::{AsRawFd, OwnedFd};

use object::{Object, ObjectSegment, SegmentFlags};

use super::demangle::demangle;
use super::protocol::Frame;
use crate::profile::Unnamed;
use symbol_table::SymbolTable;

pub struct Binary {
    pub build_id: String,
    /// The executable ones first: file offset, size, and address as linked.
    segments: Vec<(u64, u64, u64)>,
    symbols: Option<SymbolTable>,
}

impl Binary {
    pub fn open(located: &OwnedFd) -> Result<Self, Unnamed> {
        let path = format!("/proc/self/fd/{}", located.as_raw_fd());
        let file = std::fs::File::open(&path).map_err(|error| match error.kind() {
            std::io::ErrorKind::PermissionDenied => Unnamed::Denied,
            _ => Unnamed::FileUnreadable,
        })?;
        // SAFETY: a file that changes under us ends the worker at worst, and its stamp is checked
        // again before an answer is believed.
        let bytes = unsafe { memmap2::Mmap::map(&file) }.map_err(|_| Unnamed::FileUnreadable)?;
        let elf = object::File::parse(&*bytes).map_err(|_| Unnamed::FileUnreadable)?;

        let mut segments: Vec<_> = elf.segments().collect();
        segments.sort_by_key(|it| !matches!(it.flags(), SegmentFlags::Elf { p_flags } if p_flags & object::elf::PF_X != 0));
        let segments =
            segments.iter().map(|it| (it.file_range().0, it.file_range().1, it.address()));
        let build_id = elf.build_id().ok().flatten().unwrap_or_default();
        Ok(Self {
            build_id: build_id.iter().take(64).map(|byte| format!("{byte:02x}")).collect(),
            segments: segments.collect(),
            symbols: SymbolTable::open(&path, &elf),
        })
    }

    pub fn frames(&self, file_offset: u64) -> Vec<Frame> {
        let address = self.segments.iter().find_map(|(offset, size, address)| {
            address.checked_add(file_offset.checked_sub(*offset).filter(|within| within < size)?)
        });
        let symbol = address.and_then(|address| self.symbols.as_ref()?.find(address));
        let frame = |(name, full_name)| Frame { name, full_name, ..Frame::default() };
        symbol.map(demangle).map(frame).into_iter().collect()
    }
}
