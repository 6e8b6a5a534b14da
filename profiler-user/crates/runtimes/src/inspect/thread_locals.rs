//! Works out the way from a thread pointer to a thread-local variable, or to the value of a pthread
//! key, under glibc and musl on x86-64 and arm64.

use bpfprof_binary::Image;
use object::read::elf::ProgramHeader;
use object::{
    Architecture, Object, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget, elf,
};
use profiler_ebpf::unwind::VariablePath;

use super::{MappedBinary, ValidFor, Walkable, bytes_at, instructions, symbol};

/// No static block is further than this from the thread pointer, and no module id is higher.
const MAX_DISTANCE: u64 = 1 << 22;
/// A step looks through at most this many words of a block.
const MAX_WORDS: u64 = 128;
/// glibc keeps the values of keys in blocks of this many. Each has a sequence number and a value.
const GLIBC_KEYS_PER_BLOCK: u64 = 32;

/// Evenly spaced words that each thread has its own of.
#[derive(Clone, Copy)]
pub struct WordRow {
    pub first: VariablePath,
    pub stride: u16,
    pub count: u16,
}

#[derive(Clone, Copy, PartialEq)]
enum Libc {
    Glibc,
    Musl,
}

impl MappedBinary<'_> {
    /// Returns the way to a `__thread` variable of the binary. Returns `None` if the binary has no such
    /// symbol, or the dynamic linker has not relocated it yet.
    pub fn thread_local(&mut self, name: &str) -> Option<VariablePath> {
        let [offset, _] = self.symbol(name)?;
        Some(self.thread_local_block()?.plus(offset))
    }

    /// Returns all words of the binary's thread-local variables, for one whose symbol may be stripped.
    pub fn thread_local_words(&mut self) -> Walkable<WordRow> {
        let Some([_, size, _]) = self.thread_local_segment() else { return Walkable::Never };
        let count = (size / 8).min(MAX_WORDS) as u16;
        let row = |first| Walkable::Yes(WordRow { first, stride: 8, count });
        self.thread_local_block().map_or(Walkable::NotYet, row)
    }

    /// Returns the values of the first pthread keys, which are those that a runtime gets.
    pub fn first_pthread_keys(&mut self) -> Walkable<WordRow> {
        let stride = if self.with_libc(|libc, _| Some(libc)) == Some(Libc::Musl) { 8 } else { 16 };
        self.pthread_key(0).map(|first| WordRow {
            first,
            stride,
            count: GLIBC_KEYS_PER_BLOCK as u16,
        })
    }

    /// Returns the address, the size and the alignment of the template of the thread-local variables.
    fn thread_local_segment(&self) -> Option<[u64; 3]> {
        let object::File::Elf64(file) = &self.elf else { return None };
        let (endian, headers) = (file.endian(), file.elf_program_headers());
        let block = headers.iter().find(|header| header.p_type(endian) == elf::PT_TLS)?;
        Some([block.p_vaddr(endian), block.p_memsz(endian), block.p_align(endian)])
    }

    /// Returns the way to the start of the binary's block of thread-local variables.
    fn thread_local_block(&mut self) -> Option<VariablePath> {
        let [address, size, alignment] = self.thread_local_segment()?;
        // A library reaches its variables through relocations. A program needs none.
        if let Some(relocation) = self.own_relocation() {
            return self.library_block(relocation);
        }
        // A program's block is next to the thread pointer, where it keeps its alignment in the file.
        let mask = alignment.max(1) - 1;
        Some(VariablePath::thread_pointer().plus(if self.is_arm64() {
            16 + (address.wrapping_sub(16) & mask)
        } else {
            size.wrapping_add(address.wrapping_add(size).wrapping_neg() & mask).wrapping_neg()
        }))
    }

    /// Returns the type and the linked address of a dynamic relocation that refers to one of the
    /// binary's own thread-local variables, and the offset of that variable in its block.
    fn own_relocation(&self) -> Option<(u32, u64, u64)> {
        const TYPES: [u32; 6] = [
            elf::R_X86_64_TPOFF64,
            elf::R_X86_64_TLSDESC,
            elf::R_X86_64_DTPMOD64,
            elf::R_AARCH64_TLS_TPREL,
            elf::R_AARCH64_TLSDESC,
            elf::R_AARCH64_TLS_DTPMOD,
        ];
        let symbols = self.elf.dynamic_symbol_table()?;
        self.elf.dynamic_relocations()?.find_map(|(address, relocation)| {
            let RelocationFlags::Elf { r_type } = relocation.flags() else { return None };
            let value = match relocation.target() {
                _ if !TYPES.contains(&r_type) => return None,
                RelocationTarget::Symbol(index) => symbols
                    .symbol_by_index(index)
                    .ok()
                    .filter(|found| !found.is_undefined())?
                    .address(),
                _ => 0,
            };
            Some((r_type, address, value.wrapping_add_signed(relocation.addend())))
        })
    }

    /// Reads from a relocated word of the process where the dynamic linker put a library's block.
    fn library_block(&mut self, (kind, address, offset): (u32, u64, u64)) -> Option<VariablePath> {
        let at_distance = |distance: u64| {
            let is_near = (1..MAX_DISTANCE).contains(&(distance as i64).unsigned_abs());
            is_near.then(|| VariablePath::thread_pointer().plus(distance.wrapping_sub(offset)))
        };
        let module: u64 = match kind {
            elf::R_X86_64_TPOFF64 | elf::R_AARCH64_TLS_TPREL => {
                return at_distance(self.read(address)?);
            }
            elf::R_X86_64_DTPMOD64 | elf::R_AARCH64_TLS_DTPMOD => self.read(address)?,
            // A descriptor has a function and its argument. That is the distance to a static block, or
            // else points to the module id and the offset.
            _ => match self.read::<[u64; 2]>(address)? {
                [0, _] => return None,
                [_, argument] => match at_distance(argument) {
                    Some(path) => return Some(path),
                    None => self.read_absolute(argument)?,
                },
            },
        };
        if !(1..MAX_DISTANCE).contains(&module) {
            return None;
        }
        let libc = self.with_libc(|libc, _| Some(libc))?;
        let dtv = VariablePath::thread_pointer().plus(match (self.is_arm64(), libc) {
            (false, _) => 8,
            (true, Libc::Glibc) => 0,
            (true, Libc::Musl) => 8u64.wrapping_neg(),
        });
        Some(match libc {
            Libc::Glibc => dtv.follow().with_min_dtv_length(module).plus(16 * module).follow(),
            Libc::Musl => dtv.follow().plus(8 * module).follow(),
        })
    }

    /// Returns the way to the word that `pthread_getspecific(key)` returns. That is not known until the
    /// process has mapped its libc.
    pub fn pthread_key(&mut self, key: u32) -> Walkable<VariablePath> {
        let (key, is_arm64) = (u64::from(key), self.is_arm64());
        let path = self.with_libc(|libc, elf| {
            if libc == Libc::Musl {
                // The function is one load of the thread's array of values, and one from that array.
                let array = instructions::first_member(elf, symbol(elf, "pthread_getspecific")?)?;
                return Some(VariablePath::thread_pointer().plus(array).follow().plus(8 * key));
            }
            // glibc describes its structs for debuggers: a member by its bits, count and offset.
            let word = |name, index: u64| {
                let bytes = bytes_at(elf, [symbol(elf, name)?[0].wrapping_add(4 * index), 4])?;
                Some(u64::from(u32::from_le_bytes(*bytes.first_chunk()?)))
            };
            // On arm64 the thread's struct ends at the thread pointer, and on x86-64 it starts there.
            let below = if is_arm64 { word("_thread_db_sizeof_pthread", 0)? } else { 0 };
            let blocks = word("_thread_db_pthread_specific", 2)?.wrapping_sub(below);
            let block =
                VariablePath::thread_pointer().plus(blocks).plus(key / GLIBC_KEYS_PER_BLOCK * 8);
            Some(block.follow().plus(key % GLIBC_KEYS_PER_BLOCK * 16 + 8))
        });
        path.map_or(Walkable::NotYet, Walkable::Yes)
    }

    pub(crate) fn is_arm64(&self) -> bool {
        self.elf.architecture() == Architecture::Aarch64
    }

    /// Tries `work` on each file that defines `pthread_getspecific`. In a static program, that is the
    /// binary itself.
    fn with_libc<T>(&mut self, work: impl Fn(Libc, &object::File) -> Option<T>) -> Option<T> {
        self.scope = self.scope.max(ValidFor::Libc);
        let files = self.process.libc_files();
        let try_file = |elf: &object::File| {
            let has = |name| symbol(elf, name).is_some();
            if has("gnu_get_libc_version") || has("_thread_db_pthread_specific") {
                work(Libc::Glibc, elf)
            } else if has("pthread_getspecific") {
                work(Libc::Musl, elf)
            } else {
                None
            }
        };
        files
            .iter()
            .filter_map(Image::elf)
            .find_map(|elf| try_file(&elf))
            .or_else(|| try_file(&self.elf))
    }
}
