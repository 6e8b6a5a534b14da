//! The compiled BPF program, as each kernel gets it.

use aya::include_bytes_aligned;
use object::{Object, ObjectSection, ObjectSymbol};

use super::host::Version;

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = include_bytes_aligned!("../../../profiler-ebpf/objects/x86_64.bpf.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = include_bytes_aligned!("../../../profiler-ebpf/objects/aarch64.bpf.o");

/// From here on, a perf event's program may use a hash map that takes memory only as it fills.
const MAPS_GROW: Version = Version(6, 1, 0);
const BPF_F_NO_PREALLOC: u8 = 1;
/// A map's definition is its type, the sizes of its keys and values, its capacity and its flags.
const FLAGS_OFFSET: u64 = 16;

/// Only userspace adds to these, and a view or verdict that found no memory is offered again.
/// Walks through a page that found none stay deferred.
const GROWING: [&str; 3] = ["VIEWS", "PAGES", "CGROUPS"];

/// aya can set a map's capacity, but not its flags.
pub fn for_kernel(version: Version) -> Vec<u8> {
    let mut bytes = OBJECT.to_vec();
    if version >= MAPS_GROW {
        flags_of_growing().into_iter().for_each(|at| bytes[at] |= BPF_F_NO_PREALLOC);
    }
    bytes
}

fn flags_of_growing() -> [usize; GROWING.len()] {
    let elf = object::File::parse(OBJECT).expect("the object is ours");
    let flags_of = |map| {
        let symbol = elf.symbol_by_name(map)?;
        let (section, _) = elf.section_by_index(symbol.section_index()?).ok()?.file_range()?;
        Some((section + symbol.address() + FLAGS_OFFSET) as usize)
    };
    GROWING.map(|map| flags_of(map).expect("the object has this map"))
}

#[test]
fn maps_grow_only_where_the_kernel_allows_it() {
    const HASH: u32 = 1;
    for (version, expected) in [(Version(6, 0, 19), 0), (Version(6, 1, 0), 1)] {
        for (map, at) in GROWING.into_iter().zip(flags_of_growing()) {
            let bytes = &for_kernel(version)[at - FLAGS_OFFSET as usize..];
            let [kind, .., flags] = bytemuck::pod_read_unaligned::<[u32; 5]>(&bytes[..20]);
            assert_eq!((kind, flags), (HASH, expected), "{map}");
        }
    }
}
