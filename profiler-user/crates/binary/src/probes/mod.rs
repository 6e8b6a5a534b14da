//! Finds where to place uprobes: in the functions of an allocator, or in one that the user has named.

mod allocators;
mod code;
mod x86_64;

use std::collections::BTreeSet;

use bpfprof_profile::demangle::{demangle, is_mangled};
use bpfprof_profile::text::nearest;
use object::{Object, ObjectSection, ObjectSymbol, SymbolFlags, SymbolKind};
use serde::{Deserialize, Serialize};

use crate::Image;
use crate::unwind::{HOST_ISA, isa_of};
use code::Code;

/// A file is refused if it would get more probes than this.
pub const MAX_SITES: usize = 512;

/// What a probe does. An allocator's probes are attached in this order, so that no sampled block's release is missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Role {
    /// It is at an instruction by which an allocating function returns.
    Return,
    /// It is at a jump to a function that returns its first argument.
    ReturnOfArgument,
    /// These are at the start of a function that has the same arguments as their namesake.
    Free,
    Realloc,
    ReallocArray,
    Malloc,
    Calloc,
    Memalign,
    PosixMemalign,
    /// It counts the calls of a function.
    Call,
}

impl Role {
    pub fn is_return(self) -> bool {
        self <= Self::ReturnOfArgument
    }

    pub fn takes_samples(self) -> bool {
        self > Self::Free
    }

    /// How many of the function's arguments the probe reads.
    fn arguments(self) -> usize {
        match self {
            Self::Return | Self::Call => 0,
            Self::ReturnOfArgument | Self::Free | Self::Malloc => 1,
            Self::Realloc | Self::Calloc | Self::Memalign => 2,
            Self::ReallocArray | Self::PosixMemalign => 3,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Site {
    pub role: Role,
    pub file_offset: u64,
    /// Whether the kernel has to single-step the instruction, because it cannot emulate it.
    pub is_stepped: bool,
}

/// What a file has to do with a process's heap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocator {
    /// This is empty for a `malloc` of no known family.
    pub family: String,
    /// The sites in order. There are none if the file has no allocator.
    pub sites: Vec<Site>,
    pub is_go: bool,
}

/// Why a named function cannot be probed.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum FunctionError {
    /// This has the nearest names that the file has.
    NotFound(Vec<String>),
    /// The symbol is an IFUNC, so its code only chooses the function that is called.
    ChosenAtLoadTime,
    TooMany,
    /// The file is not ELF, or not of a 64-bit x86 or Arm program.
    Unsupported,
}

struct Function<'a> {
    name: &'a str,
    address: u64,
    is_ifunc: bool,
}

/// Returns the functions that a file defines. A name has no version.
fn functions<'a>(elf: &object::File<'a>) -> Vec<Function<'a>> {
    let defined = elf.symbols().chain(elf.dynamic_symbols());
    let function = |symbol: object::Symbol<'a, '_>| {
        let is_ifunc = matches!(symbol.flags(), SymbolFlags::Elf { st_info, .. } if st_info & 0xf == object::elf::STT_GNU_IFUNC);
        Some(Function {
            name: symbol.name().ok()?.split('@').next()?,
            address: symbol.address(),
            is_ifunc,
        })
    };
    defined
        .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.section_index().is_some())
        .filter_map(function)
        .collect()
}

fn is_go(image: &Image) -> bool {
    image.has(".go.buildinfo")
}

/// Whether the file is of this machine's own instruction set, whose registers the probes read.
pub fn is_native(image: &Image) -> bool {
    image.elf().and_then(|elf| isa_of(&elf)) == Some(HOST_ISA)
}

/// Returns `None` for a file that cannot be probed.
pub fn allocator(image: &Image) -> Option<Allocator> {
    let elf = image.elf()?;
    let functions = functions(&elf);
    let (family, entries) = allocators::find(&functions);
    let mut sites = BTreeSet::new();
    if !entries.is_empty() {
        let code = Code::new(image, &functions)?;
        for (address, role) in entries {
            let body = code.explore(address);
            sites.insert(code.entry_site(address, role, &body)?);
            sites.extend(body.exits.into_iter().filter(|_| role.takes_samples()));
        }
    }
    (sites.len() <= MAX_SITES).then(|| Allocator {
        family: family.into(),
        sites: Vec::from_iter(sites),
        is_go: is_go(image),
    })
}

/// Returns a site in each function whose symbol is `name`, or else whose demangled name is, with or without its parameters.
pub fn function(image: &Image, name: &str) -> Result<Vec<Site>, FunctionError> {
    let embedded = image.mini_debug_info();
    let files = Vec::from_iter([image].into_iter().chain(&embedded).filter_map(Image::elf));
    let functions = Vec::from_iter(files.iter().flat_map(functions));
    let code = Code::new(image, &functions).ok_or(FunctionError::Unsupported)?;
    let mut found = Vec::from_iter(functions.iter().filter(|function| function.name == name));
    let mut spellings = Vec::new();
    if found.is_empty() {
        for function in &functions {
            // A cold part is the rest of a call that has been counted.
            let is_part = function.name.contains(".cold") || function.name.contains(".part.");
            let (short, full) = demangle(function.name);
            found.extend(
                (!is_part && (short == name || is_mangled(function.name) && full == name))
                    .then_some(function),
            );
            spellings.push(if name.contains('(') { full } else { short });
        }
    }
    if found.iter().any(|function| function.is_ifunc) {
        return Err(FunctionError::ChosenAtLoadTime);
    }
    let addresses = BTreeSet::from_iter(found.iter().map(|function| function.address));
    let site = |address| match is_go(image) {
        true => code.site_after_stack_check(address),
        false => code.entry_site(address, Role::Call, &code.explore(address)),
    };
    match addresses.len() {
        0 => Err(FunctionError::NotFound(nearest(name, spellings))),
        1..=MAX_SITES => {
            addresses.into_iter().map(site).collect::<Option<_>>().ok_or(FunctionError::Unsupported)
        }
        _ => Err(FunctionError::TooMany),
    }
}

/// Returns the path of the dynamic loader that a program names.
pub fn interpreter(image: &Image) -> Option<String> {
    Some(bpfprof_profile::text::until_nul(image.elf()?.section_by_name(".interp")?.data().ok()?))
}
