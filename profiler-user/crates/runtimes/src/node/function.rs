//! Reads a function's name, its script and its lines.

use std::rc::Rc;

use bpfprof_profile::Function;
use bytemuck::Zeroable;
use profiler_ebpf::abi::RuntimeFrame;
use profiler_ebpf::unwind::runtimes::Block;
use profiler_ebpf::unwind::runtimes::v8::objects::{self, SCRIPT_ID, SCRIPT_NAME};

use super::heap::{Heap, for_each_chunk, smi, type_of};
use super::positions;
use crate::ScriptFunction;
use crate::jit::names::base_name;
use crate::script::{push_line, top_level};

/// A longer script has no lines past this many characters, or past this many lines.
const MAX_SOURCE_CHARACTERS: u32 = 64 << 20;
const MAX_LINES: usize = 2 << 20;
const SCRIPT_SOURCE: u16 = 8;
const SCRIPT_LINE_OFFSET: u16 = 24;
/// A `ScopeInfo` with this many variables has their names in one hash table.
const MIN_HASHED_VARIABLES: u32 = 75;

/// The bits of a `ScopeInfo`'s flags, each of which says that it has one more member.
mod scope_flag {
    pub const CLASS_VARIABLE: u32 = 1 << 10;
    pub const NAME: u32 = 3 << 12;
    pub const INFERRED_NAME: u32 = 1 << 14;
}

/// The name of a function that has none, given its script's path and its line.
pub fn anonymous(file_and_line: &str) -> String {
    format!("(anonymous) {}", base_name(file_and_line))
}

/// Where a script's lines start. V8 works that out only when it needs to.
struct Script {
    file: String,
    first_line: u32,
    /// The offset of each line after the first, and then the number of characters that were read.
    ends: Vec<u32>,
}

pub struct SourceFunction {
    pub function: Function,
    script: Rc<Script>,
    start: u32,
}

impl SourceFunction {
    /// Returns the line of an offset in the script, or 0 if that is not known.
    pub fn line_at(&self, offset: u32) -> u32 {
        let index = self.script.ends.partition_point(|end| *end <= offset);
        if index < self.script.ends.len() {
            self.script.first_line.saturating_add(index as u32)
        } else {
            0
        }
    }

    pub fn first_line(&self) -> u32 {
        self.line_at(self.start)
    }
}

impl Heap<'_> {
    pub fn identity(&mut self, shared: u64) -> Option<u64> {
        let is_function = self.is(shared, self.at.shared_type);
        is_function.then(|| {
            objects::identity(self.at, shared, &mut 0, &mut Block::zeroed(), &mut self.memory)
        })?
    }

    pub fn interpreted(&mut self, frame: &RuntimeFrame) -> Option<ScriptFunction> {
        let source = self.source_function(frame.id)?;
        let mut lines = Vec::new();
        if self.is(frame.owner, self.at.bytecode_type) {
            // A walk that was deferred may have taken another function for this one, if the collector has moved it.
            if !self.is_bytecode_of(frame.id, frame.owner) {
                return None;
            }
            // The position of the first bytecode is its distance from the pointer to the array.
            let first = u32::from(self.at.bytecode_start) - 1;
            let shifted = |[offset, line]: [u32; 2]| {
                [if offset == 0 { 0 } else { offset.saturating_add(first) }, line]
            };
            lines = self.bytecode_lines(&source, frame.owner).into_iter().map(shifted).collect();
        }
        Some(ScriptFunction { lines: Some(lines), ..ScriptFunction::by_line(source.function) })
    }

    /// Returns the bytecode behind a function's data or baseline code's, which may be wrapped in either.
    pub fn bytecode_in(&mut self, mut data: u64) -> Option<u64> {
        if self.is(data, self.at.code_type) {
            data = self.member(data, self.at.code_data)?;
        }
        if self.is(data, self.at.interpreter_data_type) {
            data = self.member(data, 8)?;
        }
        self.is(data, self.at.bytecode_type).then_some(data)
    }

    pub fn is_bytecode_of(&mut self, shared: u64, bytecode: u64) -> bool {
        let own = self.member(shared, self.at.shared_data).and_then(|data| self.bytecode_in(data));
        // A debugger runs a copy, which has the same length and the same positions.
        let mut key = |array| {
            (self.member::<u64>(array, 8), self.member::<u64>(array, self.at.bytecode_positions))
        };
        own.is_some_and(|own| own == bytecode || key(own) == key(bytecode))
    }

    /// Returns each offset in the bytecode at which the line changes. V8 has that table only once it has optimized the
    /// function or has made a stack trace through it. Until then, all of it counts as the function's first line.
    pub fn bytecode_lines(&mut self, source: &SourceFunction, bytecode: u64) -> Vec<[u32; 2]> {
        let mut lines = vec![[0, source.first_line()]];
        let table = self
            .member(bytecode, self.at.bytecode_positions)
            .filter(|table| self.is_byte_array(*table));
        let bytes = table.and_then(|table| self.bytes(table)).unwrap_or_default();
        for (offset, position) in positions::decode(&bytes, self.at) {
            push_line(
                &mut lines,
                offset,
                position.offset().map_or(0, |offset| source.line_at(offset)),
            );
        }
        lines
    }

    pub fn is_byte_array(&mut self, object: u64) -> bool {
        self.is(object, self.at.byte_array_type)
    }

    pub fn source_function(&mut self, shared: u64) -> Option<SourceFunction> {
        self.identity(shared)?;
        let script = self.member(shared, self.at.shared_script)?;
        let script = self.script(script)?;
        if self.member::<u32>(shared, self.at.shared_literal_id)? == 0 {
            return Some(SourceFunction {
                function: top_level(script.file.clone()),
                script,
                start: 0,
            });
        }
        let (name, start) = self.name_and_start(shared)?;
        let mut source = SourceFunction { function: Function::named(&name), script, start };
        if name.is_empty() {
            source.function = Function::named(&anonymous(&format!(
                "{}:{}",
                source.script.file,
                source.first_line()
            )));
        }
        source.function.file = source.script.file.clone();
        Some(source)
    }

    /// Returns a function's own name, or else the one that V8 has inferred, and its offset in its script.
    fn name_and_start(&mut self, shared: u64) -> Option<(String, u32)> {
        let scope = self.member(shared, self.at.shared_name)?;
        let (own, inferred, start) = if self.is(scope, self.at.scope_type) {
            let mut word =
                |index: u32| self.member::<u64>(scope.wrapping_add(8 * u64::from(index)), 8);
            let flags = word(0).map(|word| word as u32 | smi(word))?;
            let has = |flag: u32| u32::from(flags & flag != 0);
            let count = smi(word(2)?).min(1 << 24);
            let names = if count < MIN_HASHED_VARIABLES { count } else { 1 };
            let first = u32::from(self.at.scope_variables);
            let own = first + names + count + has(scope_flag::CLASS_VARIABLE);
            let inferred = own + 2 * has(scope_flag::NAME);
            // Node 24 moved the position before the variables.
            let start = if first == 3 { inferred + has(scope_flag::INFERRED_NAME) } else { 3 };
            let mut word =
                |index: u32| self.member::<u64>(scope.wrapping_add(8 * u64::from(index)), 8);
            let mut optional = |flag, index| if has(flag) != 0 { word(index) } else { Some(0) };
            (
                optional(scope_flag::NAME, own)?,
                optional(scope_flag::INFERRED_NAME, inferred)?,
                smi(word(start)?),
            )
        } else {
            // The bytecode has been dropped since the sample, and the function has an `UncompiledData` instead.
            let data = self.member(shared, self.at.shared_data)?;
            (scope, self.member(data, 8)?, self.member(data, 16)?)
        };
        let own = self.text(own)?;
        Some((if own.is_empty() { self.text(inferred)? } else { own }, start))
    }

    fn script(&mut self, script: u64) -> Option<Rc<Script>> {
        let (id, source): (u64, u64) =
            (self.member(script, SCRIPT_ID)?, self.member(script, SCRIPT_SOURCE)?);
        let first_line = smi(self.member(script, SCRIPT_LINE_OFFSET)?).wrapping_add(1);
        let name = self.member(script, SCRIPT_NAME)?;
        let name = Some(self.text(name)?)
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| "[eval]".into());
        let memory = &mut self.memory;
        // The scripts of two workers may have the same id and, one after the other, the same address.
        self.cache.get_or_read(self.instance, [script, id ^ source], || {
            type_of(memory, source)?;
            let (mut ends, mut offset, mut last) = (Vec::new(), 0, 0);
            let is_read = for_each_chunk(memory, source, MAX_SOURCE_CHARACTERS, |chunk| {
                for &character in chunk {
                    offset += 1;
                    if [last, character] == [0x0d, 0x0a] {
                        ends.pop_if(|end| *end == offset - 1);
                    }
                    if matches!(character, 0x0a | 0x0d | 0x2028 | 0x2029) && ends.len() < MAX_LINES
                    {
                        ends.push(offset);
                    }
                    last = character;
                }
            });
            if is_read.is_some() && ends.len() < MAX_LINES {
                ends.push(offset);
            }
            memory.forget();
            // The collector may have moved the source meanwhile.
            objects::member(memory, script, SCRIPT_SOURCE).filter(|now: &u64| *now == source)?;
            let bytes = name.len() + size_of_val(&ends[..]);
            let file = name.strip_prefix("file://").unwrap_or(&name).into();
            Some((Script { file, first_line, ends }, bytes))
        })
    }
}
