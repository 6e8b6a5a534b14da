//! Modules, locations and functions: where code is and what it is called.

use serde::{Deserialize, Serialize};

use super::{Id, InlineTable};

/// Something that holds code: a file, the kernel, a kernel module, a BPF program, or what a
/// process generated or interpreted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Module {
    pub kind: ModuleKind,
    /// The path as the process saw it, or a name in brackets.
    pub path: String,
    /// The GNU build id in hexadecimal. It is empty if there is none.
    pub build_id: String,
    /// The addresses at which the file's code was linked. With these, a separate debug file is
    /// enough to symbolize the module's offsets.
    pub segments: Vec<Segment>,
    /// The reason why the module's unsymbolized locations have no symbol.
    pub unnamed: Unnamed,
    /// The reason why some of the file's debug info could not be used. It is not stored, since a
    /// recording counts its samples under this reason in `Recording::unwind_errors`.
    pub debug_info_error: Option<DebugInfoError>,
    /// For JIT code, the advice that tells the user how to get it symbolized.
    pub remedy: String,
    /// For JIT code, the machine code that `--keep-code` stored.
    pub listings: Vec<Listing>,
    /// Whether this is JIT code that was walked by frame pointers, and is not known to keep them. It is not
    /// stored, since a recording marks the stacks through such code as broken.
    pub may_hide_callers: bool,
}

/// Why a file's functions have their names but lack source lines and inlined frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DebugInfoError {
    /// The DWARF could not be parsed.
    Damaged,
    /// The DWARF was left unread for lack of time or memory.
    OverBudget,
}

impl DebugInfoError {
    /// The name of the reason in the summary, which scripts rely on.
    pub fn code(self) -> &'static str {
        match self {
            Self::Damaged => "damaged_debug_info",
            Self::OverBudget => "debug_info_over_budget",
        }
    }
}

/// One compilation of a JIT function.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Listing {
    pub address: u64,
    pub full_name: String,
    #[serde(with = "hex")]
    pub code: Vec<u8>,
    /// The source of its instructions, where the runtime tells that.
    #[serde(default, skip_serializing_if = "InlineTable::is_empty")]
    pub inlined: InlineTable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ModuleKind {
    #[default]
    File,
    Kernel,
    /// The JIT code of one process. The module's path is that of its jitdump file if it has one,
    /// and its offsets are virtual addresses.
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
    /// The file has a full symbol table, and no symbol covers the address.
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
    /// A known runtime generated the code, and wrote no symbol for it.
    NoCodeMap,
    /// The profiler was at its limit of open files.
    OpenFileLimit,
    /// The profiler was at its limit of processes and threads, and could start no worker.
    ProcessLimit,
    /// The file could not be read under a low limit on memory, and may well be sound.
    MemoryLimit,
    /// A signal interrupted symbolization.
    Interrupted,
    /// A runtime had freed the function before it was read, or its memory could not be read.
    FunctionGone,
    /// No file of the build that perf recorded could be found.
    BuildNotFound,
}

impl Unnamed {
    /// The name of the reason in the summary, which scripts rely on.
    pub fn code(self) -> &'static str {
        match self {
            Self::NoSymbols => "no_symbols",
            Self::BetweenSymbols => "between_symbols",
            Self::FileGone => "file_gone",
            Self::FileChanged => "file_changed",
            Self::FileUnreadable => "file_unreadable",
            Self::Denied => "denied",
            Self::KernelHidden => "kernel_hidden",
            Self::OutsideAnyFile => "outside_any_file",
            Self::NoCodeMap => "no_code_map",
            Self::OpenFileLimit => "open_file_limit",
            Self::ProcessLimit => "process_limit",
            Self::MemoryLimit => "memory_limit",
            Self::Interrupted => "interrupted",
            Self::FunctionGone => "function_gone",
            Self::BuildNotFound => "build_not_found",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Segment {
    pub file_offset: u64,
    pub size: u64,
    pub linked_address: u64,
}

impl Segment {
    pub fn file_offset(segments: &[Self], linked_address: u64) -> Option<u64> {
        segments.iter().find_map(|segment| {
            let within =
                linked_address.checked_sub(segment.linked_address).filter(|at| *at < segment.size);
            segment.file_offset.checked_add(within?)
        })
    }

    pub fn linked_address(segments: &[Self], file_offset: u64) -> Option<u64> {
        segments.iter().find_map(|segment| {
            segment.linked_address.checked_add(
                file_offset
                    .checked_sub(segment.file_offset)
                    .filter(|within| *within < segment.size)?,
            )
        })
    }
}

impl Module {
    pub fn is_libc(&self) -> bool {
        ["libc.so", "libc-", "libpthread", "ld-musl"]
            .iter()
            .any(|prefix| self.file_name().starts_with(prefix))
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// One instruction, and the functions that it belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location {
    /// This is `None` for an address outside any module.
    pub module: Option<Id<Module>>,
    /// The offset from the start of the file, of the kernel's text, or of the kernel module or BPF
    /// program. For a caller, the offset is within its call instruction.
    pub offset: u64,
    /// The functions at this address, innermost first, so that all but the last were inlined. The
    /// list is empty if the address is unsymbolized.
    pub lines: Vec<Line>,
    /// For an unsymbolized address in a file, the linked address at which its function starts. It is 0 if that is not known.
    pub function_start: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    pub function: Id<Function>,
    /// The line number, or 0 if it is unknown.
    pub number: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Function {
    /// The demangled name, shortened to fit a flame graph.
    pub name: String,
    /// The demangled name with its parameters and type arguments, where the language has them.
    pub full_name: String,
    /// The path of the source file. It is empty if it is unknown.
    pub file: String,
    /// The line on which the function is declared, or 0. Only Go's functions have it, for `go build -pgo`.
    pub start_line: u32,
}

impl Function {
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), full_name: name.to_owned(), ..Self::default() }
    }

    pub fn in_file(name: &str, file: String) -> Self {
        Self { file, ..Self::named(name) }
    }

    /// How much memory the function takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.name.len() + self.full_name.len() + self.file.len()
    }
}
