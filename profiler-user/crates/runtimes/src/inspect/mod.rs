//! Looks for a runtime in a binary that a process has mapped, and works out what the BPF program needs
//! to walk its frames. A recording does this only in a worker.

mod code;
mod inspection;
mod instructions;
mod interpret;
mod labels;
mod thread_locals;

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use bpfprof_binary::Image;
use bpfprof_profile::Segment;
use bpfprof_profile::text::until_nul;
use object::{
    Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget, elf,
};
use profiler_ebpf::abi::RuntimeInstance;
use profiler_ebpf::unwind::{Memory, VariablePath};

use crate::RuntimeId;
pub use inspection::{Inspection, Recognized, ValidFor, Walkable};
pub(crate) use instructions::{arm64_words, bits};
pub use labels::{FoundLabels, may_have_labels};
pub use thread_locals::WordRow;

/// The process that has mapped a binary.
pub trait InspectedProcess: Memory {
    /// Returns the files that may be its libc, which [`is_libc`] tells by their names.
    fn libc_files(&mut self) -> Vec<Image>;

    /// Opens the PDB file beside the DLL that is mapped at `address`.
    fn pdb_file(&mut self, _address: u64) -> Option<File> {
        None
    }
}

/// Whether the file at `path` may have a process's `pthread_getspecific`.
pub fn is_libc(path: &Path) -> bool {
    let file_name = path.file_name().unwrap_or_default().as_encoded_bytes();
    ["libc.so", "libc-", "libc.musl", "libpthread", "ld-musl"]
        .iter()
        .any(|prefix| file_name.starts_with(prefix.as_bytes()))
}

/// A binary as one process has mapped it.
pub struct MappedBinary<'a> {
    pub image: &'a Image,
    elf: object::File<'a>,
    /// What is added to a linked address to give the address in the process.
    load_bias: u64,
    process: &'a mut dyn InspectedProcess,
    scope: ValidFor,
}

impl<'a> MappedBinary<'a> {
    /// The process has the binary's code from `file_offset` on at `start`. Returns `None` if the binary
    /// has no code.
    pub fn new(
        image: &'a Image,
        start: u64,
        file_offset: u64,
        process: &'a mut dyn InspectedProcess,
    ) -> Option<Self> {
        // A mapping starts at a page, which may be before its segment.
        let is_mapped =
            |segment: &Segment| file_offset < segment.file_offset.saturating_add(segment.size);
        let segment = image.segments().into_iter().find(is_mapped)?;
        let linked =
            segment.linked_address.wrapping_sub(segment.file_offset).wrapping_add(file_offset);
        let load_bias = start.wrapping_sub(linked);
        Some(Self { image, elf: image.elf()?, load_bias, process, scope: ValidFor::File })
    }

    /// Returns `None` unless the binary holds one of the runtimes whose frames we walk.
    pub fn inspect(mut self) -> Option<Inspection> {
        let (runtime, Recognized { version, walk }) =
            RuntimeId::all().find_map(|runtime| Some((runtime, runtime.inspect(&mut self)?)))?;
        let load_bias = self.load_bias;
        let walk =
            walk.map(|found| bytemuck::bytes_of(&RuntimeInstance { load_bias, ..found }).to_vec());
        Some(Inspection { runtime, version, walk, scope: self.scope })
    }

    /// Whether the binary may export or import a symbol whose name has `text` in it. This rules most
    /// binaries out more quickly than [`Self::symbol`] does.
    pub fn mentions(&self, text: &str) -> bool {
        let strings = self.image.section(".dynstr");
        strings.is_some_and(|names| memchr::memmem::find(names.bytes(), text.as_bytes()).is_some())
    }

    /// Returns the linked address and the size of a symbol that the binary defines.
    pub fn symbol(&self, name: &str) -> Option<[u64; 2]> {
        symbol(&self.elf, name)
    }

    /// Like [`Self::symbol`], for one that is in `.dynsym`. This is quick for a binary that lacks it.
    pub fn exported(&self, name: &str) -> Option<[u64; 2]> {
        self.mentions(name).then(|| self.symbol(name))?
    }

    /// Returns the `int` of each symbol whose name starts with `prefix`, by the rest of that name.
    pub fn integers(&self, prefix: &str) -> HashMap<&'a str, i32> {
        let symbols = self.elf.dynamic_symbols().chain(self.elf.symbols());
        let integer = |symbol: object::Symbol<'a, '_>| {
            let name = symbol.name_bytes().ok()?.strip_prefix(prefix.as_bytes())?;
            // A variable that is zero has no bytes in the file.
            Some((str::from_utf8(name).ok()?, self.constant(symbol.address()).unwrap_or(0)))
        };
        symbols.filter(|symbol| !symbol.is_undefined()).filter_map(integer).collect()
    }

    /// Returns the start of the text that follows `prefix` in the binary's data.
    pub fn text_after(&self, prefix: &str) -> Option<String> {
        [".data", ".rodata"].into_iter().find_map(|name| {
            let section = self.image.section(name)?;
            let start = memchr::memmem::find(section.bytes(), prefix.as_bytes())? + prefix.len();
            let rest = &section.bytes()[start..];
            Some(until_nul(&rest[..rest.len().min(256)]))
        })
    }

    /// Returns the linked address and the size of a section.
    pub fn section_extent(&self, name: &str) -> Option<[u64; 2]> {
        self.elf.section_by_name(name).map(|section| [section.address(), section.size()])
    }

    /// Reads the process's variable that was linked at this address.
    pub fn read<T: bytemuck::Pod>(&mut self, linked_address: u64) -> Option<T> {
        self.read_absolute(self.load_bias.wrapping_add(linked_address))
    }

    /// Reads the process's memory at an address of its own.
    pub fn read_absolute<T: bytemuck::Pod>(&mut self, address: u64) -> Option<T> {
        (&mut self.memory()).read_value(address)
    }

    pub fn memory(&mut self) -> &mut dyn Memory {
        self.scope = ValidFor::Process;
        self.process
    }

    pub fn load_bias(&self) -> u64 {
        self.load_bias
    }

    /// Reads from the file the initial value of the variable that was linked at this address.
    pub fn constant<T: bytemuck::Pod>(&self, linked_address: u64) -> Option<T> {
        bytes_at(&self.elf, [linked_address, size_of::<T>() as u64])
            .map(bytemuck::pod_read_unaligned)
    }

    /// Reads from the file the start of a constant C string, which is at `address` in the process.
    pub fn literal(&self, address: u64) -> Option<String> {
        let bytes = bytes_at(&self.elf, [address.wrapping_sub(self.load_bias), 64])?;
        Some(until_nul(bytes))
    }

    /// Returns the file's bytes of a function, given by its linked address and its size.
    pub fn code(&self, function: [u64; 2]) -> Option<&'a [u8]> {
        bytes_at(&self.elf, function)
    }

    /// Returns the file's bytes of a symbol.
    pub fn constant_bytes(&self, name: &str) -> Option<&'a [u8]> {
        bytes_at(&self.elf, self.symbol(name)?)
    }

    /// Returns the way to a global variable. If the program itself refers to a library's variable, the
    /// dynamic linker may move it into the program, and only the library's GOT then leads to it.
    pub fn global(&self, name: &str) -> Option<VariablePath> {
        let in_got = || {
            let symbols = self.elf.dynamic_symbol_table()?;
            self.elf.dynamic_relocations()?.find(|(_, relocation)| {
                let (RelocationFlags::Elf { r_type }, RelocationTarget::Symbol(index)) =
                    (relocation.flags(), relocation.target())
                else {
                    return false;
                };
                [elf::R_X86_64_GLOB_DAT, elf::R_AARCH64_GLOB_DAT].contains(&r_type)
                    && symbols
                        .symbol_by_index(index)
                        .is_ok_and(|symbol| symbol.name_bytes() == Ok(name.as_bytes()))
            })
        };
        let [address, _] = self.symbol(name)?;
        let by_slot = |(slot, _)| VariablePath::global(slot).follow();
        Some(in_got().map_or(VariablePath::global(address), by_slot))
    }

    /// Returns the linked address of the first global variable that a function loads. This finds a
    /// variable whose own symbol has been stripped.
    pub fn first_global_of(&self, function: &str) -> Option<u64> {
        instructions::first_global(&self.elf, self.symbol(function)?)
    }

    /// Returns the linked addresses that the first instructions of a function, given by its start and its size, make.
    pub fn addresses_in(&self, function: [u64; 2]) -> Vec<u64> {
        instructions::addresses(&self.elf, function)
    }
}

fn symbol(elf: &object::File, name: &str) -> Option<[u64; 2]> {
    let mut symbols = elf.dynamic_symbols().chain(elf.symbols());
    let found = symbols
        .find(|symbol| !symbol.is_undefined() && symbol.name_bytes() == Ok(name.as_bytes()))?;
    Some([found.address(), found.size()])
}

/// Returns the file's bytes at a linked address.
fn bytes_at<'a>(elf: &object::File<'a>, [address, size]: [u64; 2]) -> Option<&'a [u8]> {
    use object::ObjectSegment;
    elf.segments().find_map(|segment| segment.data_range(address, size).ok()?)
}
