//! The compiled BPF program, in the variant that suits the running kernel.

use aya::include_bytes_aligned;

use crate::preflight::KernelVersion;

macro_rules! object {
    ($variant:literal) => {{
        #[cfg(target_arch = "x86_64")]
        let bytes = include_bytes_aligned!(concat!(
            "../../../../../profiler-ebpf/objects/x86_64",
            $variant,
            ".bpf.o"
        ));
        #[cfg(target_arch = "aarch64")]
        let bytes = include_bytes_aligned!(concat!(
            "../../../../../profiler-ebpf/objects/aarch64",
            $variant,
            ".bpf.o"
        ));
        bytes
    }};
}

/// From this version on, a perf event's program may use a hash map that takes memory only as it fills.
const FIRST_WITH_GROWING_MAPS: KernelVersion = KernelVersion(6, 1, 0);

/// aya can set a map's capacity at load time, but not its flags, so the program is built twice.
pub fn for_kernel(version: KernelVersion) -> &'static [u8] {
    if version >= FIRST_WITH_GROWING_MAPS { object!("") } else { object!("-preallocate") }
}

#[test]
fn hash_maps_grow_only_where_the_kernel_allows_it() {
    use object::{Object, ObjectSection, ObjectSymbol};
    const HASH: u32 = 1;
    const NO_PREALLOC: u32 = 1;
    for (version, expected) in [(KernelVersion(6, 0, 19), 0), (KernelVersion(6, 1, 0), NO_PREALLOC)]
    {
        let elf = object::File::parse(for_kernel(version)).unwrap();
        for map in ["MAPPINGS", "PAGES", "CGROUP_FILTER"] {
            let symbol = elf.symbol_by_name(map).unwrap();
            let section = elf.section_by_index(symbol.section_index().unwrap()).unwrap();
            let definition = &section.data().unwrap()[symbol.address() as usize..][..20];
            let [kind, .., flags] = bytemuck::pod_read_unaligned::<[u32; 5]>(definition);
            assert_eq!((kind, flags), (HASH, expected), "{map}");
        }
    }
}
