//! Reads what is in a piece of the code cache: a compiled method with all that is inlined in it, or stubs.

use std::collections::HashMap;

use bpfprof_profile::{Function, InlineTable, Scope};
use bytemuck::Zeroable;
use profiler_ebpf::abi::{RuntimeFrame, Span, Spans};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::Block;
use profiler_ebpf::unwind::runtimes::hotspot::{self, Blob, Layout, Offsets};

use super::numbers::Numbers;
use super::polls;
use crate::blocks::CachedBlocks;
use crate::script::{self, InlineTableBuilder, c_string, member, push_line, table_bytes};
use crate::{CompiledCode, ScriptFunction};

const MAX_NAME_BYTES: u64 = 64;
/// The JVM has about 500 stubs.
const MAX_STUBS: usize = 4096;

/// Returns `None` unless the code is still that which the frame was in.
pub fn read(
    layout: &Layout,
    frame: &RuntimeFrame,
    mut memory: &mut dyn Memory,
) -> Option<ScriptFunction> {
    let (at, block) = (&layout.at, &mut Block::zeroed());
    let load = |block: &mut Block, mut memory: &mut dyn Memory| {
        Blob::load(at, frame.id, block, &mut memory)
            .filter(|blob| blob.check(at, block) == frame.check)
    };
    let blob = load(block, memory)?;
    let header = Header { at, blob, block };
    let start = blob.address(at, block, at.code_begin);
    let end = blob.by_offset(at, block, at.data_offset).min(blob.end(at, block));
    let code = table_bytes(Span::new(start, end.saturating_sub(start)), memory).unwrap_or_default();
    let (function, inlined) = match blob.is_method(at, block) {
        true => ScopeReader::read(&header, &code, &mut CachedBlocks::new(memory))?,
        false => stubs(layout, &header, start, &mut memory)?,
    };
    // The JVM may have freed the code while it was being read.
    load(block, memory)?;
    let compiled = CompiledCode { start, inlined, code };
    Some(ScriptFunction { compiled: Some(compiled.into()), ..ScriptFunction::by_line(function) })
}

struct Header<'a> {
    at: &'a Offsets,
    blob: Blob,
    block: &'a Block,
}

impl Header<'_> {
    /// Returns where a compiled method has its `PcDesc`s, its scopes and its pointers to methods. JDK 23 moved the
    /// first two out of the blob, and JDK 25 the third.
    fn tables(&self) -> ([Span; 2], u64) {
        let Self { at, blob, block } = *self;
        let between = |start: u64, end: u64| Span::new(start, end.saturating_sub(start));
        let number = |member| u64::from(block.at(member) as u32);
        if at.immutable_data == 0 {
            let [pcs, end, metadata] = [at.scopes_pcs, at.scopes_end, at.metadata]
                .map(|member| blob.by_offset(at, block, member));
            return (
                [between(pcs, end), between(blob.address(at, block, at.scopes_data), pcs)],
                metadata,
            );
        }
        let [pcs, scopes, end] = [at.scopes_pcs, at.scopes_data, at.scopes_end]
            .map(|member| block.word(at.immutable_data).wrapping_add(number(member)));
        let metadata = match at.mutable_data {
            0 => {
                blob.by_offset(at, block, at.data_offset).wrapping_add(number(at.metadata) & 0xffff)
            }
            member => block.word(member).wrapping_add(number(at.relocation_size)),
        };
        ([between(pcs, scopes), between(scopes, end)], metadata)
    }
}

struct ScopeReader<'a> {
    at: &'a Offsets,
    memory: &'a mut dyn Memory,
    scope_bytes: Vec<u8>,
    metadata: u64,
    builder: InlineTableBuilder,
    /// Each method that has been read, by its index in the metadata, with its index in the table.
    methods: HashMap<u32, (u32, ScriptFunction)>,
    /// The index in the table of each scope that has been read, by its offset.
    by_offset: HashMap<u32, u32>,
}

impl<'a> ScopeReader<'a> {
    fn read(
        header: &Header<'a>,
        code: &[u8],
        memory: &'a mut dyn Memory,
    ) -> Option<(Function, InlineTable)> {
        let (at, ([pcs, scopes], metadata)) = (header.at, header.tables());
        let own = read_method(at, header.block.word(at.nmethod_method), memory)?;
        let descriptors: Vec<[u32; 4]> = script::table(pcs, memory)?;
        let scope_bytes = table_bytes(scopes, memory)?;
        let (builder, methods, by_offset) = Default::default();
        let mut reader = Self { at, memory, scope_bytes, metadata, builder, methods, by_offset };
        // A descriptor is at the end of the instructions that it describes. The first and the last are sentinels.
        let is_real = |[end, scope, ..]: &&[u32; 4]| *scope != 0 && *end as usize <= code.len();
        let mut descriptors = descriptors.iter().filter(is_real).peekable();
        // The prologue is the method's own, whatever is inlined after it.
        let mut described = (header.block.at(at.frame_complete) as i16).max(0) as u32;
        while let Some(&[end, scope, ..]) = descriptors.next() {
            let scope = reader.scope(scope, 0)?;
            push_line(&mut reader.builder.table.starts, described, scope);
            let tail = polls::bytes_to_jump(&code[end as usize..], at.is_arm64 != 0);
            let is_undescribed = |jump: &u32| descriptors.peek().is_none_or(|next| next[0] > *jump);
            let with_tail = tail.map(|bytes| end + bytes).filter(is_undescribed);
            described = described.max(with_tail.unwrap_or(end));
        }
        push_line(&mut reader.builder.table.starts, described, InlineTable::NO_SCOPE);
        Some((own.function, reader.builder.table))
    }

    fn scope(&mut self, offset: u32, depth: usize) -> Option<u32> {
        if let Some(known) = self.by_offset.get(&offset) {
            return Some(*known);
        } else if depth >= InlineTable::MAX_DEPTH
            || self.by_offset.len() >= InlineTableBuilder::MAX_SCOPES
        {
            return None;
        }
        let bytes = self.scope_bytes.get(offset as usize..)?;
        let mut numbers = Numbers { bytes, skips_zero_bytes: self.at.skips_zero_bytes != 0 };
        let [caller, method, position] =
            [numbers.unsigned()?, numbers.unsigned()?, numbers.unsigned()?];
        let caller = if caller == 0 { None } else { Some(self.scope(caller, depth + 1)?) };
        if !self.methods.contains_key(&method) {
            let address =
                member(self.memory, self.metadata, 8 * u64::from(method.checked_sub(1)?))?;
            let found = read_method(self.at, address, self.memory)?;
            self.builder.table.functions.push(found.function.clone().into());
            self.methods.insert(method, (self.builder.table.functions.len() as u32 - 1, found));
        }
        // The position 0 is the method's entry, before its first bytecode.
        let (function, method) = &self.methods[&method];
        let scope = Scope { function: *function, line: method.line_at(position.max(1)), caller };
        let index = self.builder.intern(scope)?;
        self.by_offset.insert(offset, index);
        Some(index)
    }
}

fn read_method(at: &Offsets, address: u64, mut memory: &mut dyn Memory) -> Option<ScriptFunction> {
    let mut spans = Spans::default();
    hotspot::method::locate(at, address, &mut Block::zeroed(), &mut spans, &mut memory)?;
    super::method::from_spans(at, &spans, memory)
}

/// Returns the blob's own name, and a table of the stubs in it, if the JVM's list of those has a symbol.
fn stubs(
    layout: &Layout,
    header: &Header,
    start: u64,
    memory: &mut impl Memory,
) -> Option<(Function, InlineTable)> {
    let name = c_string(header.block.word(header.at.blob_name), MAX_NAME_BYTES, memory)?;
    let (code, mut found) = (start..header.blob.end(header.at, header.block), Vec::new());
    let mut next =
        if name.starts_with("Stub") { memory.read_value(layout.stub_list) } else { None };
    for _ in 0..MAX_STUBS {
        let Some(words) = next.and_then(|stub| memory.read_value::<[u64; 6]>(stub)) else { break };
        // A description has the next one, a group and a name. JDK 8 has an index before the stub's extent.
        let [first, end] =
            [3, 4].map(|word| words[word + usize::from(layout.at.stubs_have_index != 0)]);
        if code.contains(&first) && first < end && end <= code.end {
            found.push((
                [first, end].map(|at| (at - start) as u32),
                c_string(words[2], MAX_NAME_BYTES, memory)?,
            ));
        }
        next = Some(words[0]);
    }
    found.sort();
    let mut table = InlineTable::default();
    for (index, ([first, end], name)) in (0..).zip(found) {
        if table.starts.last().is_none_or(|[last, _]| *last <= first) {
            push_line(&mut table.starts, first, index);
            push_line(&mut table.starts, end, InlineTable::NO_SCOPE);
        }
        table.scopes.push(Scope { function: index, line: 0, caller: None });
        table.functions.push(Function::named(&name).into());
    }
    Some((Function::named(&name), table))
}
