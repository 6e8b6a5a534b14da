//! Reads a Linux ELF core file, and the files that its process mapped, into a snapshot that keeps all.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bpfprof_snapshots::{Architecture, Blocks, MappedFile, Mapping, Snapshot, VDSO};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

/// In `struct elf_prstatus`, the registers start at this word, in the order of `pt_regs`.
const FIRST_REGISTER_WORD: usize = 14;
/// These keys of the auxiliary vector give the program's entry point and the vDSO's address.
const AT_ENTRY: u64 = 9;
const AT_SYSINFO_EHDR: u64 = 33;
/// So many zeros in a row are taken for memory that a runtime has only reserved, which may be a GiB.
const UNTOUCHED_BYTES: usize = 64 << 10;

pub struct Process {
    pub snapshot: Snapshot,
    /// Where the program's own file is on this machine.
    pub executable: PathBuf,
}

/// The snapshot is of the core file's first thread, which is the one that took the signal.
pub fn import(core: &Path, root: &Path) -> Result<Process> {
    let core = &*fs::read(core)?;
    let header = FileHeader64::<LE>::parse(core).context("it is not a 64-bit ELF file")?;
    ensure!(header.e_type(LE) == elf::ET_CORE, "it is not a core file");
    let architecture = match header.e_machine(LE) {
        elf::EM_X86_64 => Architecture::X86_64,
        elf::EM_AARCH64 => Architecture::Arm64,
        _ => bail!("it is for neither x86-64 nor arm64"),
    };
    let segments = header.program_headers(LE, core)?;
    let status = words(note(core, segments, elf::NT_PRSTATUS)?);
    // On x86-64 the thread pointer follows the general registers, and on arm64 it has a note of its own.
    let count = architecture.register_count() + usize::from(architecture == Architecture::X86_64);
    let registers = status.get(FIRST_REGISTER_WORD..FIRST_REGISTER_WORD + count);
    let mut registers = registers.context("its thread's registers are cut short")?.to_vec();
    if architecture == Architecture::Arm64 {
        registers.extend(words(note(core, segments, elf::NT_ARM_TLS)?).first());
    }
    let auxiliary_vector = words(note(core, segments, elf::NT_AUXV)?);
    let auxiliary: BTreeMap<u64, u64> =
        auxiliary_vector.as_chunks().0.iter().map(|&[key, value]| (key, value)).collect();
    let file_mappings = file_mappings(note(core, segments, elf::NT_FILE)?)
        .context("its list of mapped files is damaged")?;

    let (mut mappings, mut memory, mut files) = (Vec::new(), Blocks::default(), BTreeMap::new());
    for segment in segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD) {
        let (start, size) = (segment.p_vaddr(LE), segment.p_memsz(LE));
        let end = start.checked_add(size).context("a segment ends beyond all memory")?;
        let Ok(dumped) = segment.data(LE, core) else { bail!("it is cut short") };
        // A JIT compiler may keep its code in a memory file, and the rings of io_uring have no path.
        let is_on_disk = |mapping: &&Mapping| {
            mapping.path.iter().all(|path| path.starts_with('/') && !path.starts_with("/memfd:"))
        };
        let file_mapping =
            file_mappings.iter().find(|mapping| mapping.start == start).filter(is_on_disk);
        let mut mapping =
            file_mapping.cloned().unwrap_or(Mapping { start, end, file_offset: 0, path: None });
        let is_executable = segment.p_flags(LE) & elf::PF_X != 0;
        let is_wholly_dumped = dumped.len() as u64 == size;

        if auxiliary.get(&AT_SYSINFO_EHDR) == Some(&start) {
            mapping.path = Some(VDSO.into());
            files.insert(VDSO.into(), MappedFile::new(dumped));
        } else if let Some(path) = &mapping.path
            && (is_executable || !is_wholly_dumped)
        {
            let bytes = fs::read(within(root, path))
                .with_context(|| format!("cannot read {path} under {}", root.display()))?;
            // The kernel leaves a file's unchanged pages out of a core file.
            let mapped = bytes.get(mapping.file_offset as usize..).unwrap_or_default();
            memory.insert(start, &mapped[..mapped.len().min(size as usize)]);
            if is_executable {
                files.insert(path.clone(), MappedFile::new(&bytes));
            }
        }
        for (index, chunk) in (0..).zip(dumped.chunks(UNTOUCHED_BYTES)) {
            if chunk != [0; UNTOUCHED_BYTES] {
                memory.insert(start + index * UNTOUCHED_BYTES as u64, chunk);
            }
        }
        if is_executable {
            mappings.push(mapping);
        }
    }

    let snapshot = Snapshot { architecture, registers, mappings, memory, files };
    let entry = auxiliary.get(&AT_ENTRY).and_then(|entry| snapshot.code_position(*entry));
    let executable = within(root, &entry.context("its program is not mapped")?.path);
    Ok(Process { snapshot, executable })
}

fn within(root: &Path, path: &str) -> PathBuf {
    root.join(path.trim_start_matches('/'))
}

fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect()
}

/// Returns the content of the first note of this type.
fn note<'a>(core: &'a [u8], segments: &[ProgramHeader64<LE>], kind: u32) -> Result<&'a [u8]> {
    for segment in segments {
        let Some(mut notes) = segment.notes(LE, core)? else { continue };
        while let Some(note) = notes.next()? {
            if [elf::ELF_NOTE_CORE, elf::ELF_NOTE_LINUX].contains(&note.name())
                && note.n_type(LE) == kind
            {
                return Ok(note.desc());
            }
        }
    }
    bail!("it has no note of type {kind:#x}")
}

/// Parses `NT_FILE`: a count and the page size, then each mapping's start, end and first page, and
/// then each one's path. Returns `None` if the note is malformed.
fn file_mappings(note: &[u8]) -> Option<Vec<Mapping>> {
    let (header, rest) = note.split_at_checked(16)?;
    let [count, page_size] = words(header)[..] else { return None };
    let (extents, paths) = rest.split_at_checked((count as usize).checked_mul(24)?)?;
    let (extents, mut paths) = (words(extents), paths.split(|byte| *byte == 0));
    let mapping = |&[start, end, page]: &[u64; 3]| {
        let path = Some(String::from_utf8_lossy(paths.next()?).into_owned());
        Some(Mapping { start, end, file_offset: page.checked_mul(page_size)?, path })
    };
    extents.as_chunks().0.iter().map(mapping).collect()
}
