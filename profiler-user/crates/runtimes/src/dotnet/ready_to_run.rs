//! Finds the method and the debug info of ReadyToRun code, which the compiler has put in a DLL.

use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::clr::Offsets;
use profiler_ebpf::unwind::runtimes::clr::code_map::{FUNCTION_BYTES, Section};

use super::assembly::PeImage;
use crate::script::member;

/// A method's funclets follow it in the table of functions, and only the method is in the map of entry points.
const MAX_FUNCLETS: u64 = 256;
/// A `ReadyToRunInfo` leads to that of the image which has its code, and that may be itself.
const INFO_OF_IMAGE: u64 = 40;
const MAP_BUCKETS: u64 = 16;
const MAX_PROBES: u64 = 64;
const COLLISION: u64 = 1 << 63;
const CLR_NATIVE_HEADER: u64 = 64;
const DEBUG_INFO_SECTION: u32 = 105;
const MAX_SECTIONS: u32 = 64;

pub struct PrecompiledMethod {
    /// The address of its `MethodDesc`.
    pub description: u64,
    pub start: u64,
    /// Its index in the table of functions.
    index: u64,
}

impl PrecompiledMethod {
    /// Returns the method that has the function with this index, which may be one of its funclets. The runtime enters
    /// each method in its map before the first call.
    pub fn find(
        at: &Offsets,
        section: &Section,
        function: u64,
        memory: &mut dyn Memory,
    ) -> Option<Self> {
        let module = member(memory, section.address, at.section_module)?;
        let info = member(memory, module, at.module_ready_to_run)?;
        let info = member(memory, info, INFO_OF_IMAGE)?;
        let buckets = member(memory, info, u64::from(at.entry_points) + MAP_BUCKETS)?;
        (function.saturating_sub(MAX_FUNCLETS)..=function).rev().find_map(|index| {
            let offset: u32 = member(memory, section.tables[0], index * FUNCTION_BYTES)?;
            let start = section.begin.wrapping_add(offset.into());
            Some(Self { description: look_up(buckets, start, memory)?, start, index })
        })
    }

    /// Returns the address of the method's debug info.
    pub fn debug_info(&self, section: &Section, memory: &mut dyn Memory) -> Option<u64> {
        let (image, clr_header) = PeImage::read(section.begin, memory)?;
        let header = image.address(member(memory, clr_header, CLR_NATIVE_HEADER)?);
        let count = member::<u32>(memory, header, 12u64)?.min(MAX_SECTIONS);
        let mut sections =
            (0..count).map_while(|index| member::<[u32; 3]>(memory, header, 16 + 12 * index));
        let [_, array, _] = sections.find(|[kind, ..]| *kind == DEBUG_INFO_SECTION)?;
        // An entry has the info, or else the distance back to an equal one.
        let entry = sparse_element(image.address(array), self.index, memory)?;
        let (back, after) = number(entry, memory)?;
        Some(if back == 0 { after } else { entry.wrapping_sub(back) })
    }
}

/// Looks a pointer up in the runtime's `HashMap`. Its first bucket has their number, and each other one four keys and
/// their values, which are halved.
fn look_up(buckets: u64, key: u64, memory: &mut dyn Memory) -> Option<u64> {
    let count = member::<u32>(memory, buckets, 0u64).filter(|count| *count > 1)?;
    let (seed, step) = ((key >> 2) as u32, 1 + ((key >> 5) as u32).wrapping_add(1) % (count - 1));
    for probe in 0..MAX_PROBES as u32 {
        let index = seed.wrapping_add(probe.wrapping_mul(step)) % count;
        let [keys, values]: [[u64; 4]; 2] = member(memory, buckets, 64 * (u64::from(index) + 1))?;
        if let Some(slot) = keys.iter().position(|found| *found == key) {
            return Some(values[slot] << 1);
        } else if values[0] & COLLISION == 0 {
            break;
        }
    }
    None
}

/// Returns a number, and the address after it. Its first byte ends with a one for each further byte.
fn number(address: u64, memory: &mut dyn Memory) -> Option<(u64, u64)> {
    let bytes: u64 = member(memory, address, 0u64)?;
    let length = u64::from(bytes.trailing_ones().min(4)) + 1;
    let value = if length == 5 {
        bytes >> 8 & 0xffff_ffff
    } else {
        (bytes % (1 << (8 * length))) >> length
    };
    Some((value, address.wrapping_add(length)))
}

/// Returns the address of an element of a sparse array, which has a binary tree for each 16 indexes.
fn sparse_element(array: u64, index: u64, memory: &mut dyn Memory) -> Option<u64> {
    let (header, trees) = number(array, memory).filter(|(header, _)| index < header >> 2)?;
    let width = 1 << (header & 3).min(2);
    let mut node =
        trees.wrapping_add(member::<u64>(memory, trees, index / 16 * width)? % (1 << (8 * width)));
    for bit in [8, 4, 2, 1] {
        // The low bits say whether the node has a left child, which follows it, and a right one. A node without
        // either is followed by its only element.
        let (value, after) = number(node, memory)?;
        node = match (index & bit != 0, value & 3) {
            (false, 1 | 3) => after,
            (true, 2 | 3) => node.wrapping_add(value >> 2),
            (_, 0) if value >> 2 == index % 16 => return Some(after),
            _ => return None,
        };
    }
    Some(node)
}
