//! What a snapshot holds, and how it is stored: a line with the format's version, and then the
//! [`Snapshot`] as postcard, compressed with gzip.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use anyhow::{Context, Result};
use bpfprof_pipeline::StackSnapshot;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use profiler_ebpf::unwind::{Isa, Registers};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::{Blocks, CodePosition};

/// postcard stores no field names, so any change to the types below needs a new version here.
const FIRST_LINE: &[u8] = b"bpfprof snapshot 1\n";

/// The path that the kernel reports for the vDSO. A snapshot keeps the vDSO as a file of that name.
pub const VDSO: &str = "[vdso]";

#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub architecture: Architecture,
    /// The thread's general registers, in the order of the kernel's `pt_regs`, and then perhaps its
    /// thread pointer.
    pub registers: Vec<u64>,
    /// The executable mappings, in order of address.
    pub mappings: Vec<Mapping>,
    /// The process's memory. A block that is not kept is unreadable.
    pub memory: Blocks,
    /// The mapped files, by the paths that the process saw.
    pub files: BTreeMap<String, MappedFile>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Architecture {
    X86_64,
    Arm64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    /// `None` for anonymous memory.
    pub path: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MappedFile {
    pub size: u64,
    /// A block that is not kept reads as zeros.
    pub blocks: Blocks,
    /// The copy that [`Self::open`] has made. Whoever changes the blocks must clear it.
    #[serde(skip)]
    pub copy: OnceCell<Rc<File>>,
}

impl Snapshot {
    pub fn decode(stored: &[u8]) -> Result<Self> {
        let compressed = stored.strip_prefix(FIRST_LINE).context(
            "the snapshot is not in the current format; save it again with `cargo xtask snapshot`",
        )?;
        let mut bytes = Vec::new();
        GzDecoder::new(compressed).read_to_end(&mut bytes).context("the snapshot is damaged")?;
        postcard::from_bytes(&bytes).context("the snapshot is damaged")
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut encoder = GzEncoder::new(FIRST_LINE.to_vec(), Compression::best());
        encoder.write_all(&postcard::to_stdvec(self)?)?;
        Ok(encoder.finish()?)
    }

    /// Returns the registers that a walk starts from, chosen as the BPF program chooses them.
    pub fn sampled_registers(&self) -> Result<Registers> {
        Ok(self.at_sample()?.header.registers)
    }

    pub(crate) fn at_sample(&self) -> Result<StackSnapshot> {
        StackSnapshot::at_sample(self.architecture.isa(), &self.registers)
            .context("a register is missing")
    }

    /// Returns 0 if the snapshot does not have it.
    pub fn thread_pointer(&self) -> u64 {
        self.registers.get(self.architecture.register_count()).copied().unwrap_or(0)
    }

    pub fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        self.mappings.iter().find(|mapping| (mapping.start..mapping.end).contains(&address))
    }

    /// Returns `None` unless `address` is in an executable mapping of a file.
    pub fn code_position(&self, address: u64) -> Option<CodePosition> {
        let mapping = self.mapping_at(address)?;
        let file_offset = mapping.file_offset + (address - mapping.start);
        Some(CodePosition { path: mapping.path.clone()?, file_offset })
    }
}

impl Architecture {
    /// The last part of a snapshot's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Arm64 => "arm64",
        }
    }

    /// How many general registers a core file has in common with `pt_regs`.
    pub fn register_count(self) -> usize {
        match self {
            Self::X86_64 => 21,
            Self::Arm64 => 34,
        }
    }

    pub fn isa(self) -> Isa {
        match self {
            Self::X86_64 => Isa::X86_64,
            Self::Arm64 => Isa::Arm64,
        }
    }
}

impl MappedFile {
    pub fn new(bytes: &[u8]) -> Self {
        let mut blocks = Blocks::default();
        blocks.insert(0, bytes);
        Self { size: bytes.len() as u64, blocks, copy: OnceCell::new() }
    }

    /// Returns a copy in memory that can be mapped like the original.
    pub fn open(&self) -> std::io::Result<File> {
        if let Some(copy) = self.copy.get() {
            return copy.try_clone();
        }
        let file = File::from(memfd_create("snapshot", MemfdFlags::CLOEXEC)?);
        file.set_len(self.size)?;
        for (offset, bytes) in self.blocks.runs() {
            file.write_all_at(&bytes, offset)?;
        }
        self.copy.get_or_init(|| file.into()).try_clone()
    }
}
