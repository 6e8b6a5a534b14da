//! Finds the parts of a DLL in the memory of its process.

use std::io::Read;

use profiler_ebpf::abi::Span;
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::clr::code_map::PE_HEADER;

use super::metadata::Metadata;
use super::pdb::{MAX_PDB_BYTES, Pdb};
use crate::inspect::InspectedProcess;
use crate::script::member;

const DEBUG_DIRECTORY: u64 = 6;
const CLR_DIRECTORY: u64 = 14;
const CLR_HEADER_BYTES: u32 = 72;
const MAX_SECTIONS: u16 = 32;
/// The types of entries in the debug directory.
const CODE_VIEW: u32 = 2;
const EMBEDDED_PDB: u32 = 17;

/// A PE file in memory.
pub struct PeImage {
    base: u64,
    directories: u64,
    /// The relative address, the size and the file offset of each section. A DLL without native code is mapped as
    /// the file is. Any other has its sections at their addresses, and this is then empty.
    sections: Vec<[u32; 3]>,
}

impl PeImage {
    /// Returns the address of the header, which has the file's time stamp eight bytes in.
    pub fn header(base: u64, memory: &mut dyn Memory) -> Option<u64> {
        let header = base.wrapping_add(member::<u32>(memory, base, PE_HEADER)?.into());
        (member(memory, header, 0u64) == Some(*b"PE\0\0")).then_some(header)
    }

    /// Returns the image, and the address of its CLR header.
    pub fn read(base: u64, memory: &mut dyn Memory) -> Option<(Self, u64)> {
        let header = Self::header(base, memory)?;
        let [_, _, _, count, _, _, _, _, _, _, optional_bytes, _, magic]: [u16; 13] =
            member(memory, header, 0u64)?;
        let section = |index: u16| {
            let offset = 24 + u64::from(optional_bytes) + 40 * u64::from(index) + 12;
            member(memory, header, offset)
        };
        let sections = (0..count.min(MAX_SECTIONS)).map(section).collect::<Option<_>>()?;
        let directories = header.wrapping_add(if magic == 0x10b { 120 } else { 136 });
        [Vec::new(), sections].into_iter().find_map(|sections| {
            let image = Self { base, directories, sections };
            let clr_header = image.directory(CLR_DIRECTORY, memory)?.start;
            let [bytes, _, metadata]: [u32; 3] = member(memory, clr_header, 0u64)?;
            let magic = member(memory, image.address(metadata), 0u64);
            (bytes == CLR_HEADER_BYTES && magic == Some(*b"BSJB")).then_some((image, clr_header))
        })
    }

    pub fn address(&self, relative: u32) -> u64 {
        let holds = |[start, bytes, _]: &&[u32; 3]| relative.wrapping_sub(*start) < *bytes;
        let in_file =
            |[start, _, offset]: &[u32; 3]| offset.wrapping_add(relative.wrapping_sub(*start));
        self.base.wrapping_add(self.sections.iter().find(holds).map_or(relative, in_file).into())
    }

    fn directory(&self, index: u64, memory: &mut dyn Memory) -> Option<Span> {
        let [start, bytes]: [u32; 2] = member(memory, self.directories, 8 * index)?;
        Some(Span::new(self.address(start), bytes.into()))
    }

    /// Returns the data of an entry of the debug directory.
    fn debug_entry(&self, kind: u32, memory: &mut dyn Memory) -> Option<Span> {
        let entries: Vec<[u32; 7]> =
            crate::script::table(self.directory(DEBUG_DIRECTORY, memory)?, memory)?;
        // The version of a portable PDB's entry ends with the letters PM. A native PDB's entry has none.
        let [.., bytes, start, _] =
            entries.into_iter().find(|entry| entry[3] == kind && entry[2] != 0)?;
        Some(Span::new(self.address(start), bytes.into()))
    }

    /// Returns the PDB that the compiler wrote with this DLL, whether that is in the DLL or beside it.
    fn pdb(&self, process: &mut dyn InspectedProcess) -> Option<Pdb> {
        let code_view = self.debug_entry(CODE_VIEW, process)?;
        let id = member(process, code_view.start, 4u64)?;
        let mut bytes = Vec::new();
        let read = match self.debug_entry(EMBEDDED_PDB, process) {
            Some(entry) => {
                // The deflated bytes follow a magic number and their size.
                let mut deflated = vec![0; u64::from(entry.bytes).min(MAX_PDB_BYTES) as usize];
                process.read(entry.start, &mut deflated)?;
                flate2::read::DeflateDecoder::new(deflated.get(8..)?)
                    .take(MAX_PDB_BYTES)
                    .read_to_end(&mut bytes)
            }
            None => process.pdb_file(self.base)?.take(MAX_PDB_BYTES).read_to_end(&mut bytes),
        };
        // A PDB that cannot be read costs only the lines.
        Pdb::new(read.ok().map(|_| bytes)?, id)
    }
}

pub struct Assembly {
    pub metadata: Metadata,
    pub pdb: Option<Pdb>,
}

impl Assembly {
    /// Returns the assembly whose DLL is mapped at `base`, and about how much memory it takes.
    pub fn read(base: u64, process: &mut dyn InspectedProcess) -> Option<(Self, usize)> {
        let (image, clr_header) = PeImage::read(base, process)?;
        let metadata = Metadata::read(image.address(member(process, clr_header, 8u64)?), process)?;
        let pdb = image.pdb(process);
        let bytes = size_of::<Self>() + pdb.as_ref().map_or(0, Pdb::bytes);
        Some((Self { metadata, pdb }, bytes))
    }
}
