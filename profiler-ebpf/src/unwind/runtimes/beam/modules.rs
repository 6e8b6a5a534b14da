//! Leads from an address to its module and its function. Both the step and userspace use this.

use bytemuck::{Pod, Zeroable};

use super::super::Block;
use super::super::reading::{mix, read, search};
use super::{Layout, Offsets};
use crate::unwind::Memory;

/// The size of the `struct ranges` of one code index, which starts with an array and its length.
pub const RANGES_BYTES: u64 = 32;
/// An entry of that array has the start and the end of a module.
pub const RANGE_BYTES: u64 = 16;
/// A module's header has the address of its MD5 sum this far before its table of functions.
const MD5_BEFORE_FUNCTIONS: u16 = 16;
pub const HEADER_LINE_TABLE: u16 = 72;

/// One version of a module.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub struct Module {
    /// The address of its `BeamCodeHeader`, which its code follows.
    pub header: u64,
    /// This differs between two modules that have had that address.
    pub identity: u64,
    function_count: u64,
}

/// Returns the module that has `address`. Its old version is found too, for as long as a process may run it.
#[inline(always)]
pub(super) fn find(
    layout: &Layout,
    address: u64,
    block: &mut Block,
    memory: &mut impl Memory,
) -> Option<Module> {
    let index: u32 = memory.read_value(layout.active_code_index)?;
    let [first, count] = read(memory, layout.ranges, RANGES_BYTES * u64::from(index)).ok()?;
    let range = search::<u64>(memory, [first, count, RANGE_BYTES], address)?;
    let [start, end]: [u64; 2] = memory.read_value(range)?;
    (start..end).contains(&address).then(|| Module::read(&layout.at, start, block, memory))?
}

impl Module {
    #[inline(always)]
    pub fn read(
        at: &Offsets,
        header: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Option<Self> {
        block.load(memory, header, at.header_functions).ok()?;
        let sum = block.word(at.header_functions.wrapping_sub(MD5_BEFORE_FUNCTIONS));
        let identity = mix(mix(sum, block.word(HEADER_LINE_TABLE)), memory.read_value(sum)?);
        Some(Self { header, identity, function_count: block.word(0) })
    }

    /// Returns the index, the start and the end of the function that has `address`.
    #[inline(always)]
    pub fn function_at(
        &self,
        at: &Offsets,
        address: u64,
        memory: &mut impl Memory,
    ) -> Option<(u64, [u64; 2])> {
        let table = self.header.wrapping_add(at.header_functions.into());
        let entry = search::<u64>(memory, [table, self.function_count, 8], address)?;
        let [start, end] = memory.read_value(entry)?;
        (start..end).contains(&address).then_some((entry.wrapping_sub(table) / 8, [start, end]))
    }

    /// The check value of the frames of the function that starts at this address.
    #[inline(always)]
    pub fn check(&self, function: u64) -> u64 {
        mix(self.identity, function)
    }
}
