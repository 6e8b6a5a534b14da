//! The bytes of one ELF file.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Deref;
use std::rc::Rc;

use bpfprof_profile::{Segment, Unnamed};
use gimli::{EndianReader, LittleEndian};
use object::{CompressionFormat, Object, ObjectSection, ObjectSegment, SegmentFlags};
use rustix::fs::{MemfdFlags, memfd_create};

/// The limit on one file's DWARF after decompression. A compressed section that claims to be larger counts as damaged.
pub(crate) const MAX_DECOMPRESSED_BYTES: u64 = 768 << 20;
const MAX_MINI_DEBUG_INFO_BYTES: u64 = 128 << 20;

#[derive(Debug)]
enum Bytes {
    Mapped(memmap2::Mmap),
    InMemory(Vec<u8>),
}

#[derive(Clone, Debug)]
pub struct SharedBytes(Rc<Bytes>);

impl Deref for SharedBytes {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        match &*self.0 {
            Bytes::Mapped(bytes) => bytes,
            Bytes::InMemory(bytes) => bytes,
        }
    }
}

// SAFETY: the bytes are behind an `Rc` and never move, whatever becomes of the handle.
unsafe impl gimli::StableDeref for SharedBytes {}
// SAFETY: a clone points at the same bytes.
unsafe impl gimli::CloneStableDeref for SharedBytes {}

pub type Section = EndianReader<LittleEndian, SharedBytes>;

pub fn section_of(bytes: Vec<u8>) -> Section {
    Section::new(SharedBytes(Rc::new(Bytes::InMemory(bytes))), LittleEndian)
}

pub fn empty_section() -> Section {
    section_of(Vec::new())
}

pub fn hex(bytes: &[u8]) -> String {
    hex::encode(&bytes[..bytes.len().min(64)])
}

/// An ELF file of any architecture, mapped or in memory.
pub struct Image {
    /// The file that is mapped. It is `None` for an image that was made from bytes.
    file: Option<File>,
    pub bytes: SharedBytes,
    /// The GNU build id in hexadecimal. It is empty if the file has none.
    pub build_id: String,
}

impl Image {
    /// Maps a file into memory. Fails if it cannot be mapped or is not ELF.
    pub fn map(file: File) -> Result<Self, Unnamed> {
        // SAFETY: if the file changes while it is mapped, the worst result is that the worker
        // crashes. Its size and modification time are checked again before a response is used.
        let mapped = unsafe { memmap2::Mmap::map(&file) }.or(Err(Unnamed::FileUnreadable))?;
        Self::parse(Bytes::Mapped(mapped), Some(file))
    }

    /// Takes the content of a file. Fails if that is not ELF.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, Unnamed> {
        Self::parse(Bytes::InMemory(bytes), None)
    }

    fn parse(bytes: Bytes, file: Option<File>) -> Result<Self, Unnamed> {
        let bytes = SharedBytes(Rc::new(bytes));
        let elf = object::File::parse(&*bytes).or(Err(Unnamed::FileUnreadable))?;
        // A damaged note counts as no build id, since the symbols may still be sound.
        let build_id = hex(elf.build_id().unwrap_or_default().unwrap_or_default());
        Ok(Self { file, bytes, build_id })
    }

    /// Returns the file that is mapped, if there is one.
    pub fn file(&self) -> Option<&File> {
        self.file.as_ref()
    }

    pub fn into_file(self) -> Option<File> {
        self.file
    }

    /// Returns another handle to the same bytes.
    pub fn share(&self) -> Self {
        Self { file: None, bytes: self.bytes.clone(), build_id: self.build_id.clone() }
    }

    /// Returns a descriptor with the image's content, for a library that cannot read from memory.
    pub(crate) fn descriptor(&self) -> io::Result<File> {
        if let Some(file) = &self.file {
            return file.try_clone();
        }
        let mut file = File::from(memfd_create("symbols", MemfdFlags::CLOEXEC)?);
        file.write_all(&self.bytes)?;
        Ok(file)
    }

    /// Parses the headers again. The constructor has parsed them once, so this returns `None` only if
    /// the file has been overwritten since.
    pub fn elf(&self) -> Option<object::File<'_>> {
        object::File::parse(&*self.bytes).ok()
    }

    /// Returns the executable segments, or all segments if none is executable, because a loader may
    /// map any of them to run.
    pub fn segments(&self) -> Vec<Segment> {
        let Some(elf) = self.elf() else { return Vec::new() };
        let mut segments: Vec<_> = elf.segments().take(64).collect();
        let runs = |flags| matches!(flags, SegmentFlags::Elf { p_flags } if p_flags & object::elf::PF_X != 0);
        if segments.iter().any(|segment| runs(segment.flags())) {
            segments.retain(|segment| runs(segment.flags()));
        }
        let plain = |segment: &object::Segment| Segment {
            file_offset: segment.file_range().0,
            size: segment.file_range().1,
            linked_address: segment.address(),
        };
        segments.iter().map(plain).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.decompressed_size(name) > 0
    }

    /// Returns a section's size after decompression, or 0 if it is missing or its header is
    /// damaged.
    pub fn decompressed_size(&self, name: &str) -> u64 {
        let size = || {
            Some(self.elf()?.section_by_name(name)?.compressed_file_range().ok()?.uncompressed_size)
        };
        size().unwrap_or(0)
    }

    /// Returns a section's content, decompressed. It is `None` if the section is missing or
    /// damaged.
    pub fn section(&self, name: &str) -> Option<Section> {
        let elf = self.elf()?;
        let section = elf.section_by_name(name)?;
        let stored = section.compressed_file_range().ok()?;
        if stored.format != CompressionFormat::None
            && stored.uncompressed_size > MAX_DECOMPRESSED_BYTES
        {
            return None;
        }
        Some(match section.uncompressed_data().ok()? {
            std::borrow::Cow::Owned(bytes) => section_of(bytes),
            std::borrow::Cow::Borrowed(bytes) => {
                let start = section.file_range()?.0 as usize;
                Section::new(self.bytes.clone(), LittleEndian).range(start..start + bytes.len())
            }
        })
    }

    /// Returns a section's zlib stream, or `None` if it is not compressed that way, in which case
    /// [`Self::section`] reads it.
    pub fn deflated(&self, name: &str) -> Option<Section> {
        let range = self.elf()?.section_by_name(name)?.compressed_file_range().ok()?;
        let stream =
            range.data(&*self.bytes).ok().filter(|data| data.format == CompressionFormat::Zlib)?;
        let start = range.offset as usize;
        Some(Section::new(self.bytes.clone(), LittleEndian).range(start..start + stream.data.len()))
    }

    /// Returns the small ELF file of symbols that Fedora and Android embed in a stripped one. If it
    /// is damaged, its addresses are counted as having no symbols.
    pub fn mini_debug_info(&self) -> Option<Self> {
        let packed = self.section(".gnu_debugdata")?;
        let mut bytes = Vec::new();
        lzma_rust2::XzReader::new(packed.bytes(), false)
            .take(MAX_MINI_DEBUG_INFO_BYTES)
            .read_to_end(&mut bytes)
            .ok()?;
        Self::from_bytes(bytes).ok()
    }
}
