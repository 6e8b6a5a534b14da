//! What the interpreters that the BPF program walks have in common: where one is in a binary, and
//! the frames that the program sends.

use std::ops::Range;

use bpfprof_binary::Image;
use bpfprof_profile::{Function, Segment};
use object::{Object, ObjectSymbol};
use profiler_ebpf::abi::Interpreter;
use profiler_ebpf::abi::frame_flag;
use serde::{Deserialize, Serialize};

use crate::RuntimeId;

/// An interpreter in a binary, in terms that hold wherever the binary is mapped.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct InterpreterInFile {
    /// Selects the BPF program's walker.
    pub(crate) language: u32,
    /// The struct offsets that differ between the interpreter's versions.
    pub(crate) offsets: [u32; 3],
    /// The evaluator is the native function that runs interpreted code.
    evaluator_file_offset: u64,
    evaluator_size: u64,
    /// The distance in memory from the evaluator to the variable at which a walk starts.
    pub(crate) state_distance: u64,
}

impl InterpreterInFile {
    /// Looks for any runtime's interpreter in a binary. A recording calls this only in a worker.
    pub fn find(image: &Image) -> Option<Self> {
        RuntimeId::all().find_map(|runtime| runtime.find_interpreter(image))
    }

    /// Finds the evaluator and the variable with the interpreter's state by their exported names.
    pub(crate) fn from_symbols(image: &Image, evaluator: &str, state: &str) -> Option<Self> {
        // Most binaries have neither name, and a search of the strings shows that more quickly than
        // reading each symbol does.
        memchr::memmem::find(image.section(".dynstr")?.bytes(), state.as_bytes())?;
        let elf = image.elf()?;
        let find_symbol = |name: &str| {
            elf.dynamic_symbols()
                .find(|symbol| symbol.is_definition() && symbol.name_bytes() == Ok(name.as_bytes()))
        };
        let (evaluator, state) = (find_symbol(evaluator)?, find_symbol(state)?);
        Some(Self {
            language: 0,
            offsets: [0; 3],
            evaluator_file_offset: Segment::file_offset(&image.segments(), evaluator.address())?,
            evaluator_size: evaluator.size(),
            state_distance: state.address().wrapping_sub(evaluator.address()),
        })
    }

    /// Returns the interpreter's addresses in a process that has mapped the binary from
    /// `file_offset` at `addresses`, or `None` if that mapping does not hold the evaluator.
    pub fn mapped_at(&self, addresses: Range<u64>, file_offset: u64) -> Option<Interpreter> {
        let start =
            addresses.start.checked_add(self.evaluator_file_offset.checked_sub(file_offset)?)?;
        let end = start.checked_add(self.evaluator_size).filter(|end| *end <= addresses.end)?;
        Some(Interpreter {
            language: self.language,
            offsets: self.offsets,
            state: start.wrapping_add(self.state_distance),
            evaluator: [start, end],
        })
    }
}

/// One call of a script's function, as the BPF program copied it from the process.
#[derive(Clone, Copy)]
pub struct ScriptFrame<'a> {
    flags: u8,
    class: &'a [u8],
    name: &'a [u8],
}

impl<'a> ScriptFrame<'a> {
    /// Splits the payload of an interpreter record into its frames, innermost first.
    pub fn parse_all(mut bytes: &'a [u8]) -> Vec<Self> {
        let next = || {
            let (&flags, rest) = bytes.split_first()?;
            let mut parts = rest.splitn(3, |byte| *byte == 0);
            let frame = Self { flags, class: parts.next()?, name: parts.next()? };
            bytes = parts.next()?;
            Some(frame)
        };
        std::iter::from_fn(next).collect()
    }

    /// Whether this is the outermost frame of one native call to the evaluator.
    pub fn is_entry(&self) -> bool {
        self.flags & frame_flag::ENTRY != 0
    }

    /// The function's name with its class. It is the same in every call of one function.
    pub fn qualified_name(&self) -> Vec<u8> {
        if self.class.is_empty() {
            return self.name.to_vec();
        }
        [self.class, b"::", self.name].concat()
    }

    pub fn function(&self) -> Function {
        let mut function = Function::named(&String::from_utf8_lossy(&self.qualified_name()));
        // Code outside any function goes by its script's path, of which a graph shows the last part.
        if self.flags & frame_flag::FILE != 0 {
            function.name = crate::jit::names::base_name(&function.full_name).into();
        }
        function
    }
}
