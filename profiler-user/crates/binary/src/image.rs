//! The bytes of one ELF file.

use std::fs::File;
use std::io::{Read, Write};
use std::ops::Deref;
use std::rc::Rc;

use bpfprof_profile::Segment;
use gimli::{EndianReader, LittleEndian};
use object::{CompressionFormat, Object, ObjectSection, ObjectSegment, SegmentFlags};

const MAX_MINI_DEBUG_INFO_BYTES: u64 = 128 << 20;

#[derive(Debug)]
enum Bytes {
    Mapped(memmap2::Mmap),
    Unpacked(Vec<u8>),
}

#[derive(Clone, Debug)]
pub struct Shared(Rc<Bytes>);

impl Deref for Shared {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        match &*self.0 {
            Bytes::Mapped(bytes) => bytes,
            Bytes::Unpacked(bytes) => bytes,
        }
    }
}

// SAFETY: the bytes are behind an `Rc` and never move, whatever becomes of the handle.
unsafe impl gimli::StableDeref for Shared {}
// SAFETY: a clone points at the same bytes.
unsafe impl gimli::CloneStableDeref for Shared {}

pub type Section = EndianReader<LittleEndian, Shared>;

pub fn section_of(bytes: Vec<u8>) -> Section {
    Section::new(Shared(Rc::new(Bytes::Unpacked(bytes))), LittleEndian)
}

pub fn empty_section() -> Section {
    section_of(Vec::new())
}

pub fn hex(bytes: &[u8]) -> String {
    hex::encode(&bytes[..bytes.len().min(64)])
}

pub struct Image {
    pub file: File,
    pub bytes: Shared,
    pub build_id: String,
}

impl Image {
    pub fn of(file: File) -> Option<Self> {
        // SAFETY: a file that changes under us ends the worker at worst, and its stamp is checked
        // again before an answer is believed.
        let bytes = Shared(Rc::new(Bytes::Mapped(unsafe { memmap2::Mmap::map(&file) }.ok()?)));
        let build_id =
            hex(object::File::parse(&*bytes).ok()?.build_id().ok().flatten().unwrap_or_default());
        Some(Self { file, bytes, build_id })
    }

    pub fn elf(&self) -> Option<object::File<'_>> {
        object::File::parse(&*self.bytes).ok()
    }

    /// The executable ones, or all if there are none: a loader may map any of them to run.
    pub fn segments(&self) -> Vec<Segment> {
        let Some(elf) = self.elf() else { return Vec::new() };
        let mut segments: Vec<_> = elf.segments().take(64).collect();
        let runs = |flags| matches!(flags, SegmentFlags::Elf { p_flags } if p_flags & object::elf::PF_X != 0);
        if segments.iter().any(|segment| runs(segment.flags())) {
            segments.retain(|segment| runs(segment.flags()));
        }
        let plain = |it: &object::Segment| Segment {
            file_offset: it.file_range().0,
            size: it.file_range().1,
            linked_address: it.address(),
        };
        segments.iter().map(plain).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.unpacked_size(name) > 0
    }

    pub fn unpacked_size(&self, name: &str) -> u64 {
        let size = || {
            Some(self.elf()?.section_by_name(name)?.compressed_file_range().ok()?.uncompressed_size)
        };
        size().unwrap_or(0)
    }

    /// A section's content, unpacked.
    pub fn section(&self, name: &str) -> Option<Section> {
        let elf = self.elf()?;
        let section = elf.section_by_name(name)?;
        Some(match section.uncompressed_data().ok()? {
            std::borrow::Cow::Owned(bytes) => section_of(bytes),
            std::borrow::Cow::Borrowed(bytes) => {
                let start = section.file_range()?.0 as usize;
                Section::new(self.bytes.clone(), LittleEndian).range(start..start + bytes.len())
            }
        })
    }

    /// A section's zlib stream, if it is packed that way.
    pub fn deflated(&self, name: &str) -> Option<Section> {
        let range = self.elf()?.section_by_name(name)?.compressed_file_range().ok()?;
        let stream =
            range.data(&*self.bytes).ok().filter(|it| it.format == CompressionFormat::Zlib)?;
        let start = range.offset as usize;
        Some(Section::new(self.bytes.clone(), LittleEndian).range(start..start + stream.data.len()))
    }

    /// The small ELF file of symbols that Fedora and Android pack into a stripped one.
    pub fn mini_debug_info(&self) -> Option<Self> {
        let packed = self.section(".gnu_debugdata")?;
        let mut bytes = Vec::new();
        lzma_rust2::XzReader::new(packed.bytes(), false)
            .take(MAX_MINI_DEBUG_INFO_BYTES)
            .read_to_end(&mut bytes)
            .ok()?;
        let mut file =
            File::from(rustix::fs::memfd_create("symbols", rustix::fs::MemfdFlags::CLOEXEC).ok()?);
        file.write_all(&bytes).ok()?;
        Self::of(file)
    }
}
