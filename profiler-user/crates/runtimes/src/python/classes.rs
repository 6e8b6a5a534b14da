//! Finds the qualified name of a method before 3.11, when only a function had one, and no frame led to
//! its function. It is looked for in the class of the first argument, and in that class's bases.

use bytemuck::Zeroable;
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::Block;
use profiler_ebpf::unwind::runtimes::python::{Layout, code};

use super::function::text;
use crate::script::member;

const MAX_BASES: u64 = 32;
const MAX_ATTRIBUTES: u64 = 4096;
const MAX_CELLS: u64 = 4;
/// How many wrappers may be around a method, such as `classmethod`, `property` or a decorator.
const MAX_WRAPPERS: u32 = 3;
const MEMORY_PAGE_BYTES: u64 = 4096;

/// `class` is 0 if the code has no arguments.
pub fn qualified_name(
    layout: &Layout,
    class: u64,
    code: u64,
    mut memory: &mut dyn Memory,
) -> Option<String> {
    let order = member(memory, Some(class).filter(|class| *class != 0)?, layout.type_order)?;
    let name = member(memory, code, layout.code_name)?;
    let function = items(layout, order, MAX_BASES, memory).into_iter().find_map(|base| {
        let dict = member(memory, base, layout.type_dict)?;
        function_within(layout, attribute(layout, dict, name, memory)?, code, MAX_WRAPPERS, memory)
    })?;
    let qualified = member(memory, function, layout.function_name)?;
    // A string that cannot be read leaves the method its plain name.
    text(code::text(layout, qualified, &mut Block::zeroed(), &mut memory).ok()?, memory)
}

fn items(layout: &Layout, tuple: u64, limit: u64, memory: &mut dyn Memory) -> Vec<u64> {
    // A tuple has its length where a bytes object does.
    let length: u64 = member(memory, tuple, layout.bytes_length).unwrap_or(0);
    let item = |index| member::<u64>(memory, tuple, u64::from(layout.tuple_items) + 8 * index);
    (0..length.min(limit)).map_while(item).collect()
}

/// Returns what may be the value of the interned string `name` in a dict. No public header has the
/// struct of its keys, so this looks for the word after that pointer.
fn attribute(layout: &Layout, dict: u64, name: u64, memory: &mut dyn Memory) -> Option<u64> {
    let used: u64 = member(memory, dict, layout.dict_used)?;
    let mut start: u64 = member(memory, dict, layout.dict_keys)?;
    // An entry has three words, and the index that comes before the entries is smaller than they are.
    let end = start.checked_add(48 * (used.min(MAX_ATTRIBUTES) + 4))?;
    while start < end {
        let mut words = vec![
            0u64;
            (MEMORY_PAGE_BYTES - start % MEMORY_PAGE_BYTES).min(end - start).div_ceil(8)
                as usize
        ];
        memory.read(start, bytemuck::cast_slice_mut(&mut words))?;
        if let Some(index) = words.iter().position(|word| *word == name) {
            return member(memory, start, 8 * (index as u64 + 1));
        }
        start = start.checked_add(8 * words.len() as u64)?;
    }
    None
}

/// Returns the function that has `code`, if `object` is that function or wraps it. A wrong guess on the
/// way does no harm, since nothing but that function has the pointer in that place and a string too.
fn function_within(
    layout: &Layout,
    object: u64,
    code: u64,
    wrappers: u32,
    memory: &mut dyn Memory,
) -> Option<u64> {
    if member(memory, object, layout.function_code) == Some(code) {
        return Some(object);
    }
    // A `classmethod` has its function where a cell has its value, and a `property` two functions.
    let first_members: [u64; 2] = member(memory, object, layout.wrapped_object)?;
    let (wrappers, closure) =
        (wrappers.checked_sub(1)?, member(memory, object, layout.function_closure));
    let cells = items(layout, closure.unwrap_or(0), MAX_CELLS, memory).into_iter();
    let captured =
        Vec::from_iter(cells.filter_map(|cell| member(memory, cell, layout.wrapped_object)));
    let mut inner = first_members.into_iter().chain(captured);
    inner.find_map(|inner| function_within(layout, inner, code, wrappers, memory))
}
