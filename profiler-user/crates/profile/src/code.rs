//! Where code is and what it is called.

use serde::{Deserialize, Serialize};

use super::Id;

/// Something that holds code: a file, the kernel, a kernel module, a BPF program, or what a
/// process generated or interpreted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Module {
    pub kind: ModuleKind,
    /// The path as the process saw it, or a name in brackets.
    pub path: String,
    /// In hex; empty if there is none.
    pub build_id: String,
    /// Where its code was linked. With these, a debug file alone can name its addresses.
    pub segments: Vec<Segment>,
    /// Why those of its addresses that have no name have none.
    pub unnamed: Unnamed,
    /// For JIT code, what would give it names.
    pub remedy: String,
    /// For JIT code under `--keep-code`.
    pub listings: Vec<Listing>,
}

/// One compilation of a JIT function.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Listing {
    pub address: u64,
    pub full_name: String,
    #[serde(with = "hex")]
    pub code: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ModuleKind {
    #[default]
    File,
    Kernel,
    /// One process's. Its path is its jitdump file's if it has one, and its offsets are addresses.
    Jit,
    Interpreted,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Unnamed {
    /// The file is stripped.
    #[default]
    NoSymbols,
    /// It has all its symbols, and none covers the address.
    BetweenSymbols,
    /// The file could not be found again once its process had ended.
    FileGone,
    /// The file was rewritten in place after it was mapped.
    FileChanged,
    /// The file is not ELF, is damaged, or is past a limit.
    FileUnreadable,
    /// The profiler may not open the file.
    Denied,
    KernelHidden,
    OutsideAnyFile,
    /// A runtime that we know made the code, and gave no name for it.
    NoCodeMap,
    /// The profiler was at its limit of open files.
    OpenFileLimit,
    /// The profiler was at its limit of processes and threads, and could start no worker.
    ProcessLimit,
    /// The file could not be read under a low limit on memory, and may well be sound.
    MemoryLimit,
    /// A signal cut the naming short.
    Interrupted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Segment {
    pub file_offset: u64,
    pub size: u64,
    pub linked_address: u64,
}

impl Segment {
    pub fn file_offset(segments: &[Self], linked_address: u64) -> Option<u64> {
        segments.iter().find_map(|it| {
            let within = linked_address.checked_sub(it.linked_address).filter(|at| *at < it.size);
            it.file_offset.checked_add(within?)
        })
    }

    pub fn linked_address(segments: &[Self], file_offset: u64) -> Option<u64> {
        segments.iter().find_map(|it| {
            it.linked_address.checked_add(
                file_offset.checked_sub(it.file_offset).filter(|within| *within < it.size)?,
            )
        })
    }
}

impl Module {
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// One instruction, and the functions that it belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location {
    /// `None` outside any file.
    pub module: Option<Id<Module>>,
    /// From the start of the file, of the kernel's text, or of the kernel module or BPF program.
    /// For a caller, this is within its call instruction.
    pub offset: u64,
    /// Innermost first: all but the last were inlined. Empty if the address has no name.
    pub lines: Vec<Line>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    pub function: Id<Function>,
    /// 0 if unknown.
    pub number: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    /// Short enough for a graph.
    pub name: String,
    /// With its parameters and type arguments, where the language has them.
    pub full_name: String,
    /// The source file; empty if unknown.
    pub file: String,
}

impl Function {
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), full_name: name.to_owned(), file: String::new() }
    }
}
