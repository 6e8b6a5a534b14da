//! Reads a function's name, its file and its lines from its module.

use bpfprof_profile::Function;
use bytemuck::Zeroable;
use profiler_ebpf::abi::{RuntimeFrame, Span};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::Block;
use profiler_ebpf::unwind::runtimes::beam::Layout;
use profiler_ebpf::unwind::runtimes::beam::modules::{HEADER_LINE_TABLE, Module};

use super::terms;
use crate::ScriptFunction;
use crate::blocks::CachedBlocks;
use crate::script::{member, push_line, without_inlining};

/// A function starts with an `ErtsCodeInfo`, which has its module, its name and its arity at this offset.
const INFO_MFA: u64 = 16;
const INFO_BYTES: u64 = 40;
/// A location has its line in this many low bits, and above them the index of its file.
const LINE_BITS: u32 = 24;

/// Returns `None` unless the module is still that which the frame was in.
pub fn read(
    layout: &Layout,
    frame: &RuntimeFrame,
    process: &mut dyn Memory,
) -> Option<ScriptFunction> {
    let memory = &mut CachedBlocks::new(process);
    let read_module = |memory: &mut CachedBlocks| {
        Module::read(&layout.at, frame.owner, &mut Block::zeroed(), memory)
            .filter(|module| module.check(frame.id) == frame.check)
    };
    let (index, [start, end]) = read_module(memory)?.function_at(&layout.at, frame.id, memory)?;
    let [module, name, arity]: [u64; 3] = member(memory, start, INFO_MFA)?;
    let [module, name] =
        [module, name].map(|atom| terms::atom(layout, atom, memory).map(terms::quoted));
    let start = start.checked_add(INFO_BYTES).filter(|start| *start <= end)?;
    // A module that was compiled without lines has no table.
    let (file, lines) = lines(frame.owner, index, start, memory).unwrap_or_default();
    let function = Function::in_file(&format!("{}:{}/{arity}", module?, name?), file);
    let code = Span::new(start, end - start);
    let table = without_inlining(&function, &lines, code.bytes);
    let found = ScriptFunction::compiled(function, code, table, memory);
    // The BEAM may have purged the module while it was being read.
    memory.forget();
    read_module(memory).map(|_| found)
}

/// Returns the file of the function with this index, and each offset in its code at which the line changes.
fn lines(
    header: u64,
    index: u64,
    start: u64,
    memory: &mut dyn Memory,
) -> Option<(String, Vec<[u32; 2]>)> {
    // For each function, the table leads to its part of one array of addresses. Another array has their locations.
    let table = member(memory, header, HEADER_LINE_TABLE)?;
    let [files, width, locations, all_addresses]: [u64; 4] = member(memory, table, 0u64)?;
    let [first, end]: [u64; 2] = member(memory, table, 24 + 8 * index)?;
    let addresses: Vec<u64> =
        crate::script::table(Span::new(first, end.checked_sub(first)?), memory)?;
    let (mut file, mut lines) = (None, Vec::new());
    for (number, address) in (first.checked_sub(all_addresses)? / 8..).zip(addresses) {
        let location = match width as u32 {
            2 => member::<u16>(memory, locations, 2 * number)?.into(),
            _ => member::<u32>(memory, locations, 4 * number)?,
        };
        // Code from an included file has no line, since a function has one file.
        let is_own =
            location != 0 && *file.get_or_insert(location >> LINE_BITS) == location >> LINE_BITS;
        let offset =
            if lines.is_empty() { 0 } else { address.saturating_sub(start).try_into().ok()? };
        push_line(&mut lines, offset, if is_own { location % (1 << LINE_BITS) } else { 0 });
    }
    let name = member(memory, files, 8 * file?)?;
    Some((terms::string(name, memory), lines))
}
