//! A function that a runtime's step has found, and what all runtimes share in reading one.

use std::collections::HashMap;

use bpfprof_profile::{Function, InlineTable, Scope};
use bytemuck::{Pod, Zeroable};
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance, Span, Spans};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::{Block, LocateContext, Walker};
use serde::{Deserialize, Serialize};

use crate::jit::names::base_name;

/// A longer name or path is cut short.
const MAX_TEXT_BYTES: u32 = 4096;
/// A function with a larger table has no lines.
const MAX_TABLE_BYTES: u32 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScriptFunction {
    pub function: Function,
    /// Each position at which the line changes, in order, with the new line. This is `None` if a
    /// frame's position is its line.
    pub lines: Option<Vec<[u32; 2]>>,
    /// Whether the live process may have more to tell, such as the function's class or its lines.
    pub is_partial: bool,
    /// Present for one compilation of the function. The sum of a frame's id and its position is then an address.
    pub compiled: Option<Box<CompiledCode>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CompiledCode {
    /// The address of the first instruction.
    pub start: u64,
    pub inlined: InlineTable,
    /// The instructions, if they are wanted for `--keep-code`.
    pub code: Vec<u8>,
}

impl ScriptFunction {
    /// A function whose frames have their line for a position.
    pub fn by_line(function: Function) -> Self {
        Self { function, lines: None, is_partial: false, compiled: None }
    }

    pub(crate) fn named(name: &str) -> Self {
        Self::by_line(Function::named(name))
    }

    /// One compilation of a function, whose instructions are in `code`.
    pub(crate) fn compiled(
        function: Function,
        code: Span,
        inlined: InlineTable,
        memory: &mut dyn Memory,
    ) -> Self {
        let (start, code) = (code.start, table_bytes(code, memory).unwrap_or_default());
        Self {
            compiled: Some(CompiledCode { start, inlined, code }.into()),
            ..Self::by_line(function)
        }
    }

    /// About how much memory the function takes.
    pub fn bytes(&self) -> usize {
        let compiled = self.compiled.as_ref();
        self.function.bytes()
            + size_of_val(self.lines.as_deref().unwrap_or_default())
            + compiled.map_or(0, |compiled| compiled.inlined.bytes() + compiled.code.len())
    }

    /// Returns 0 if the line is not known.
    pub fn line_at(&self, position: u32) -> u32 {
        self.lines.as_ref().map_or(position, |lines| line_at(lines, position))
    }
}

/// Looks a position up in a table of lines. Returns 0 if it is before the first.
pub(crate) fn line_at(lines: &[[u32; 2]], position: u32) -> u32 {
    lines[..lines.partition_point(|[start, _]| *start <= position)]
        .last()
        .map_or(0, |[_, line]| *line)
}

/// An [`InlineTable`] that is being filled, and has each scope once.
#[derive(Default)]
pub(crate) struct InlineTableBuilder {
    pub table: InlineTable,
    indexes: HashMap<Scope, u32>,
}

impl InlineTableBuilder {
    pub const MAX_SCOPES: usize = 1 << 16;

    /// Returns the scope's index, or `None` if the table is full.
    pub fn intern(&mut self, scope: Scope) -> Option<u32> {
        let scopes =
            Some(&mut self.table.scopes).filter(|scopes| scopes.len() < Self::MAX_SCOPES)?;
        Some(*self.indexes.entry(scope).or_insert_with(|| {
            scopes.push(scope);
            scopes.len() as u32 - 1
        }))
    }
}

/// Adds to a table of lines, unless the line stays the same.
pub(crate) fn push_line(lines: &mut Vec<[u32; 2]>, position: u32, line: u32) {
    lines.pop_if(|[start, _]| *start == position);
    if lines.last().is_none_or(|[_, last]| *last != line) {
        lines.push([position, line]);
    }
}

/// Returns the table of a compilation in which nothing is inlined. `lines` has each offset in the code at which the
/// line changes, and the new line or 0.
pub(crate) fn without_inlining(
    function: &Function,
    lines: &[[u32; 2]],
    code_bytes: u32,
) -> InlineTable {
    let mut numbers = Vec::from_iter(lines.iter().map(|[_, line]| *line));
    numbers.sort_unstable();
    numbers.dedup();
    let start = |&[offset, line]: &[u32; 2]| {
        [offset, numbers.partition_point(|other| *other < line) as u32]
    };
    let starts = lines.iter().filter(|[offset, _]| *offset < code_bytes).map(start);
    InlineTable {
        functions: vec![function.clone().into()],
        starts: starts.chain([[code_bytes, InlineTable::NO_SCOPE]]).collect(),
        scopes: numbers.iter().map(|&line| Scope { function: 0, line, caller: None }).collect(),
    }
}

/// Locates a frame's function, and has `convert` read its spans. Returns `None` if the function cannot
/// be read, or another has taken its place.
pub(crate) fn read<W: Walker>(
    instance: &RuntimeInstance,
    frame: &RuntimeFrame,
    memory: &mut dyn Memory,
    convert: impl FnOnce(&RuntimeFrame, &Spans, &mut dyn Memory) -> Option<ScriptFunction>,
) -> Option<ScriptFunction> {
    let locate = |mut memory: &mut dyn Memory| {
        let (mut frame, mut spans, block) = (*frame, Spans::default(), &mut Block::zeroed());
        let context = LocateContext { instance, frame: &mut frame, block, spans: &mut spans };
        W::locate(context, &mut memory).map(|_| (frame, spans))
    };
    let (located, spans) = locate(memory)?;
    let function = convert(&located, &spans, memory)?;
    // A live process may have freed the function while it was being read.
    (locate(memory)?.1 == spans).then_some(function)
}

/// Reads the member at `offset` of the struct at `base`.
pub(crate) fn member<T: Pod>(
    mut memory: &mut dyn Memory,
    base: u64,
    offset: impl Into<u64>,
) -> Option<T> {
    (&mut memory).read_value(base.wrapping_add(offset.into()))
}

pub(crate) fn text_bytes(span: Span, memory: &mut dyn Memory) -> Option<Vec<u8>> {
    table_bytes(Span { bytes: span.bytes.min(MAX_TEXT_BYTES), ..span }, memory)
}

pub(crate) fn text(span: Span, memory: &mut dyn Memory) -> Option<String> {
    Some(String::from_utf8_lossy(&text_bytes(span, memory)?).into_owned())
}

pub(crate) fn table_bytes(span: Span, memory: &mut dyn Memory) -> Option<Vec<u8>> {
    let mut bytes = vec![0; Some(span.bytes).filter(|bytes| *bytes <= MAX_TABLE_BYTES)? as usize];
    if !bytes.is_empty() {
        memory.read(span.start, &mut bytes)?;
    }
    Some(bytes)
}

pub(crate) fn table<T: Pod>(span: Span, memory: &mut dyn Memory) -> Option<Vec<T>> {
    Some(bytemuck::pod_collect_to_vec(&table_bytes(span, memory)?))
}

/// Reads a string up to its NUL, or as far as it can be read. Returns `None` if not even its first byte can.
pub(crate) fn c_string(
    address: u64,
    max_bytes: u64,
    mut memory: &mut dyn Memory,
) -> Option<String> {
    let mut bytes = (0..max_bytes)
        .map_while(|index| (&mut memory).read_value::<u8>(address.wrapping_add(index)))
        .peekable();
    bytes.peek()?;
    Some(String::from_utf8_lossy(&Vec::from_iter(bytes.take_while(|byte| *byte != 0))).into_owned())
}

/// Code outside any function goes by its file's path, of which a graph shows the last part.
pub(crate) fn top_level(file: String) -> Function {
    Function { name: base_name(&file).into(), full_name: file.clone(), file, start_line: 0 }
}

/// Names a function that may belong to a class or a package, in a language that joins the two with `::`.
pub(crate) fn qualified(owner: &str, name: &str, file: String) -> Function {
    match (owner, name) {
        (_, "") => top_level(file),
        ("", _) => Function::in_file(name, file),
        _ => Function::in_file(&format!("{owner}::{name}"), file),
    }
}
