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

/// aya can set a map's capacity but not its flags. Only the views are worth it: they are large, and
/// one that finds no memory is offered again.
pub fn for_kernel(version: Version) -> Vec<u8> {
    let mut bytes = OBJECT.to_vec();
    if let Some(flags) = flags_of("VIEWS").filter(|_| version >= MAPS_GROW) {
        bytes[flags] |= BPF_F_NO_PREALLOC;
    }
    bytes
}

fn flags_of(map: &str) -> Option<usize> {
    let elf = object::File::parse(OBJECT).ok()?;
    let symbol = elf.symbol_by_name(map)?;
    let (section, _) = elf.section_by_index(symbol.section_index()?).ok()?.file_range()?;
    Some((section + symbol.address() + FLAGS_OFFSET) as usize)
}

#[test]
fn views_are_allocated_as_they_come_only_where_the_kernel_allows_it() {
    let view_bytes = size_of::<profiler_ebpf::tables::View>() as u32;
    let definition = |version| {
        let bytes = &for_kernel(version)[flags_of("VIEWS").unwrap() - FLAGS_OFFSET as usize..];
        bytemuck::pod_read_unaligned::<[u32; 5]>(&bytes[..20])
    };
    assert_eq!(definition(Version(6, 0, 19)), [1, 4, view_bytes, 1, 0]);
    assert_eq!(definition(Version(6, 1, 0)), [1, 4, view_bytes, 1, 1]);
}
