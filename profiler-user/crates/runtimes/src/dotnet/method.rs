//! Reads the method that a frame is in: its name from its DLL, and its lines from that DLL's PDB.

use bpfprof_profile::Function;
use bytemuck::Zeroable;
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance, Span};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::Block;
use profiler_ebpf::unwind::runtimes::clr::code_map::{
    FUNCTION_BYTES, Method, MethodDescription, Section, image_of,
};
use profiler_ebpf::unwind::runtimes::clr::{FrameKind, Layout, Offsets};

use super::assembly::{Assembly, PeImage};
use super::ready_to_run::PrecompiledMethod;
use super::{bounds, names};
use crate::blocks::CachedBlocks;
use crate::inspect::InspectedProcess;
use crate::script::{c_string, line_at, member, push_line, without_inlining};
use crate::{ScriptFunction, SourceCache};

/// Stands for a method of an assembly that the program has emitted, whose metadata is in no DLL.
const EMITTED: &str = "[emitted method]";

/// The machine code that a frame is in.
struct Code {
    span: Span,
    /// The address of the `MethodDesc`.
    description: u64,
    /// The method's first instruction, which for a funclet of ReadyToRun code is before the span.
    method_start: u64,
    /// The address of the part of the debug info that has the bounds.
    debug_info: Option<u64>,
}

/// Returns `None` unless the code is still that which the frame was in.
pub fn read(
    instance: &RuntimeInstance,
    frame: &RuntimeFrame,
    process: &mut dyn InspectedProcess,
    cache: &mut SourceCache,
) -> Option<ScriptFunction> {
    let layout: &Layout = instance.layout();
    let (at, memory) = (&layout.at, &mut CachedBlocks::new(process));
    let code = match FrameKind::of(frame) {
        FrameKind::Stub => return Some(ScriptFunction::named("[stub]")),
        FrameKind::Jit => jit_code(layout, frame, memory)?,
        FrameKind::ReadyToRun => precompiled_code(at, frame, memory)?,
    };
    let (function, lines) = match identify(at, code.description, memory)? {
        Identity::Named(name) => (Function::named(&name), Vec::new()),
        Identity::InImage { base, row, type_row } => {
            let header = PeImage::header(base, memory)?;
            let stamp = member(memory, header, 8u64)?;
            let assembly =
                cache.get_or_read(instance, [base, stamp], || Assembly::read(base, process))?;
            let memory = &mut CachedBlocks::new(process);
            // The runtime and the metadata must agree on the method's type.
            names::type_of(&assembly.metadata, row, memory)
                .filter(|found| *found % (1 << 16) == type_row)?;
            let name = names::method_name(&assembly.metadata, row, memory)?;
            let (file, statements) =
                assembly.pdb.as_ref().and_then(|pdb| pdb.lines(row)).unwrap_or_default();
            let lines = lines(&code, &statements, at.major_version, memory).unwrap_or_default();
            (Function::in_file(&name, file), lines)
        }
    };
    let table = without_inlining(&function, &lines, code.span.bytes);
    let found = ScriptFunction::compiled(function, code.span, table, process);
    // The runtime may have freed the method while it was being read.
    let is_same = !matches!(FrameKind::of(frame), FrameKind::Jit)
        || jit_method(layout, frame, &mut (process as &mut dyn Memory)).is_some();
    is_same.then_some(found)
}

fn jit_method(
    layout: &Layout,
    frame: &RuntimeFrame,
    memory: &mut impl Memory,
) -> Option<(Section, Method)> {
    let block = &mut Block::zeroed();
    let section = Section::find(layout, frame.id, block, memory)?;
    let method = Method::read(&layout.at, &section, frame.id, block, memory)?;
    (method.check == frame.check).then_some((section, method))
}

fn jit_code(layout: &Layout, frame: &RuntimeFrame, memory: &mut CachedBlocks) -> Option<Code> {
    let (section, method) = jit_method(layout, frame, memory)?;
    let [first, count] = method.functions(&layout.at, memory)?;
    let [_, end]: [u32; 2] = member(memory, first, count.checked_sub(1)? * FUNCTION_BYTES)?;
    let debug_info = member(memory, method.header, 0u64)?;
    Some(Code {
        span: Span::new(
            method.start,
            section.begin.wrapping_add(end.into()).checked_sub(method.start)?,
        ),
        description: member(memory, method.header, layout.at.header_method)?,
        method_start: method.start,
        debug_info: bounds::after_jit_header(debug_info, layout.at.major_version, memory),
    })
}

fn precompiled_code(at: &Offsets, frame: &RuntimeFrame, memory: &mut CachedBlocks) -> Option<Code> {
    let section = Section::read(at, frame.owner - 1, &mut Block::zeroed(), memory)?;
    let entry = section.function_at(section.tables, frame.id, memory)?;
    let [begin, end]: [u32; 2] = memory.read_value(entry)?;
    let method = PrecompiledMethod::find(
        at,
        &section,
        entry.wrapping_sub(section.tables[0]) / FUNCTION_BYTES,
        memory,
    )?;
    (section.begin.wrapping_add(begin.into()) == frame.id).then(|| Code {
        span: Span::new(frame.id, end.saturating_sub(begin).into()),
        description: method.description,
        method_start: method.start,
        debug_info: method.debug_info(&section, memory),
    })
}

/// Returns each offset in the code at which the line changes.
fn lines(
    code: &Code,
    statements: &[[u32; 2]],
    version: u16,
    memory: &mut dyn Memory,
) -> Option<Vec<[u32; 2]>> {
    let info = code.debug_info.filter(|_| !statements.is_empty())?;
    let (skipped, mut lines) = (code.span.start.wrapping_sub(code.method_start) as u32, Vec::new());
    // The compiler's own code, such as the jump of a loop, has line 0, and counts as the statement before it.
    let written = Vec::from_iter(statements.iter().copied().filter(|[_, line]| *line != 0));
    for (native, il) in bounds::read(info, version, memory)? {
        push_line(
            &mut lines,
            native.saturating_sub(skipped),
            il.map_or(0, |il| line_at(&written, il)),
        );
    }
    Some(lines)
}

enum Identity {
    Named(String),
    /// The DLL's address, the method's row in its metadata, and the low half of its type's.
    InImage {
        base: u64,
        row: u32,
        type_row: u32,
    },
}

fn identify(at: &Offsets, address: u64, memory: &mut CachedBlocks) -> Option<Identity> {
    let description = MethodDescription::read(at, address, memory)?;
    if description.is_dynamic {
        let name = member(memory, address, at.dynamic_name)?;
        return Some(Identity::Named(c_string(name, 256, memory).unwrap_or_default()));
    }
    let high_bits = u32::from(member::<u16>(memory, description.chunk, at.chunk_tokens)?);
    let row = (high_bits << MethodDescription::ROW_BITS | description.row_bits) % (1 << 24);
    let table = memory.read_value(description.chunk)?;
    // The second word of a `MethodTable` has its type's row after a few flags.
    let flags: u32 = member(memory, table, 8u64)?;
    let (module, type_row) = match at.major_version {
        8 => (module_in_version_8(at, table, memory)?, flags >> 16),
        _ => (member(memory, table, at.table_module)?, (flags >> 8) % (1 << 16)),
    };
    Some(match image_of(at, module, memory)? {
        0 => Identity::Named(EMITTED.into()),
        base => Identity::InImage { base, row, type_row },
    })
}

/// In version 8, an instance of a generic type has the module that loaded it. If another one defines it, that is in an
/// optional member. The first two of those follow the fixed members, and the others the table of virtual methods.
fn module_in_version_8(at: &Offsets, mut table: u64, memory: &mut dyn Memory) -> Option<u64> {
    const IS_TABLE: u64 = 2;
    const HAS_OTHER_MODULE: u16 = 0x10;
    let canonical: u64 = member(memory, table, at.table_canonical)?;
    if canonical % 4 == IS_TABLE {
        table = canonical - IS_TABLE;
    }
    let [optional, _, virtuals]: [u16; 3] = member(memory, table, 8u64)?;
    let offset = match (optional & HAS_OTHER_MODULE != 0)
        .then(|| u64::from((optional % HAS_OTHER_MODULE).count_ones()))
    {
        None => at.table_module.into(),
        Some(before @ ..2) => 48 + 8 * before,
        Some(before) => 48 + 8 * (before + u64::from(virtuals.div_ceil(8))),
    };
    member(memory, table, offset)
}
