//! Reads a piece of code in V8's heap: a baseline function, an optimized one with all that is inlined in it, or a
//! regular expression.

use std::collections::HashMap;

use bpfprof_profile::{Function, InlineTable, Scope};
use bytemuck::Zeroable;
use profiler_ebpf::abi::{RuntimeFrame, Span};
use profiler_ebpf::unwind::runtimes::Block;
use profiler_ebpf::unwind::runtimes::v8::objects::{self, Code};
use profiler_ebpf::unwind::runtimes::v8::{FrameKind, Layout};

use super::function::SourceFunction;
use super::heap::{Heap, smi};
use super::positions::{self, Position};
use crate::ScriptFunction;
use crate::script::{InlineTableBuilder, line_at, push_line, table_bytes, without_inlining};

/// A graph shows this many characters of a regular expression.
const MAX_PATTERN_CHARACTERS: usize = 80;
/// An array of literals refers to functions weakly, which this bit of a pointer says.
const WEAK: u64 = 2;

impl Heap<'_> {
    fn code(&mut self, frame: &RuntimeFrame) -> Option<Code> {
        Code::read(self.at, frame.id, &mut Block::zeroed(), &mut self.memory)
    }

    /// Whether the objects that a frame leads to are still those that it was sampled in.
    pub fn has_function_of(&mut self, frame: &RuntimeFrame) -> bool {
        let mut check = || match FrameKind::of(frame) {
            FrameKind::Compiled => {
                let code = self.code(frame)?;
                Some(
                    code.check(match code.kind {
                        kind if kind == self.at.regexp_kind && frame.owner == 0 => 0,
                        kind if kind == self.at.regexp_kind => code
                            .is_of_regexp(self.at, frame.owner, &mut self.memory)
                            .then_some(frame.owner)?,
                        _ => self.identity(frame.owner)?,
                    }),
                )
            }
            _ => Some(objects::function_check(self.identity(frame.id)?, frame.owner)),
        };
        check() == Some(frame.check)
    }

    pub fn compiled(&mut self, frame: &RuntimeFrame) -> Option<ScriptFunction> {
        if !self.has_function_of(frame) {
            return None;
        }
        let code = self.code(frame)?;
        let (function, inlined) = if code.kind == self.at.regexp_kind {
            let function = self.regexp(frame.owner)?;
            (function.clone(), without_inlining(&function, &[], code.bytes))
        } else {
            let source = self.source_function(frame.owner)?;
            let function = source.function.clone();
            let table = match code.kind == self.at.baseline_kind {
                true => without_inlining(
                    &function,
                    &self.baseline_lines(&code, frame.owner, &source)?,
                    code.bytes,
                ),
                false => ScopeReader::read(self, &code, source)?,
            };
            (function, table)
        };
        let start = frame.id.wrapping_add(self.at.stream_instructions.into());
        Some(ScriptFunction::compiled(
            function,
            Span::new(start, code.bytes.into()),
            inlined,
            &mut self.memory,
        ))
    }

    fn regexp(&mut self, data: u64) -> Option<Function> {
        if data == 0 {
            return Some(Function::named("[regular expression]"));
        }
        let source = self.member(data, self.at.regexp_source)?;
        let pattern = self.text(source)?;
        let mut name = String::from_iter(pattern.chars().take(MAX_PATTERN_CHARACTERS));
        name += if name.len() < pattern.len() { "…" } else { "" };
        Some(Function {
            name: format!("RegExp: {name}"),
            ..Function::named(&format!("RegExp: {pattern}"))
        })
    }

    /// Returns `None` unless the code is of the function `shared`.
    fn baseline_lines(
        &mut self,
        code: &Code,
        shared: u64,
        source: &SourceFunction,
    ) -> Option<Vec<[u32; 2]>> {
        let array =
            self.bytecode_in(code.data).filter(|array| self.is_bytecode_of(shared, *array))?;
        let by_bytecode = self.bytecode_lines(source, array);
        let [sizes, count] = self.instance.layout::<Layout>().bytecode_sizes;
        let sizes = table_bytes(
            Span::new(self.instance.load_bias.wrapping_add(sizes), count),
            &mut self.memory,
        )?;
        let table = self.member(code.object, self.at.code_positions)?;
        let (table, bytecode) =
            (self.bytes(table)?, self.bytes_from(array, self.at.bytecode_start)?);
        let mut lines = vec![[0, source.first_line()]];
        for [start, offset] in positions::baseline_starts(&table, &bytecode, &sizes) {
            push_line(&mut lines, start, line_at(&by_bytecode, offset));
        }
        Some(lines)
    }
}

struct ScopeReader<'a, 'b> {
    heap: &'a mut Heap<'b>,
    literals: u64,
    /// The position of each inlined call, and in the low half of the second word its function's index in the literals.
    calls: Vec<[u64; 2]>,
    builder: InlineTableBuilder,
    /// The functions of the table, of which the first is the compiled one.
    sources: Vec<SourceFunction>,
    by_literal: HashMap<u16, u32>,
}

impl<'a, 'b> ScopeReader<'a, 'b> {
    fn read(heap: &'a mut Heap<'b>, code: &Code, own: SourceFunction) -> Option<InlineTable> {
        let at = heap.at;
        let [literals, calls, exits] =
            [at.deopt_literals, at.deopt_inlining, at.deopt_inlining + 1]
                .map(|index| heap.element(code.data, index));
        let calls = bytemuck::pod_collect_to_vec(&heap.bytes(calls?)?);
        let positions = heap.member(code.object, at.code_positions)?;
        let positions = heap.bytes(positions)?;
        // Some releases of Node 24 give the code of the compiler Maglev no positions.
        let entry = Scope {
            function: 0,
            line: if positions.is_empty() { 0 } else { own.first_line() },
            caller: None,
        };
        let (mut builder, by_literal): (InlineTableBuilder, _) = Default::default();
        let first = builder.intern(entry)?;
        builder.table.starts.push([0, first]);
        let mut reader =
            Self { heap, literals: literals?, calls, builder, sources: vec![own], by_literal };
        // The code ends with the exits of deoptimizations, which have no positions.
        let end =
            Some(smi(exits?)).filter(|start| (1..code.bytes).contains(start)).unwrap_or(code.bytes);
        for (offset, position) in
            positions::decode(&positions, at).filter(|(offset, _)| *offset < end)
        {
            let scope = reader.scope(position, 0)?;
            push_line(&mut reader.builder.table.starts, offset, scope);
        }
        push_line(&mut reader.builder.table.starts, end, InlineTable::NO_SCOPE);
        let functions = reader.sources.into_iter().map(|source| source.function.into()).collect();
        Some(InlineTable { functions, ..reader.builder.table })
    }

    fn scope(&mut self, position: Position, depth: usize) -> Option<u32> {
        if depth >= InlineTable::MAX_DEPTH {
            return None;
        }
        let (mut function, mut caller) = (0, None);
        if let Some(index) = position.inlining() {
            let [call, literal] = *self.calls.get(usize::from(index))?;
            caller = Some(self.scope(Position(call), depth + 1)?);
            // A function that is inlined in itself has the index -1.
            if literal as i32 >= 0 {
                function = self.function((literal as u32).try_into().ok()?)?;
            }
        }
        let line =
            position.offset().map_or(0, |offset| self.sources[function as usize].line_at(offset));
        self.builder.intern(Scope { function, line, caller })
    }

    fn function(&mut self, literal: u16) -> Option<u32> {
        if !self.by_literal.contains_key(&literal) {
            let shared = self.heap.element(self.literals, literal)? & !WEAK;
            self.sources.push(self.heap.source_function(shared)?);
            self.by_literal.insert(literal, self.sources.len() as u32 - 1);
        }
        Some(self.by_literal[&literal])
    }
}
