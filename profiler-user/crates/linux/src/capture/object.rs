//! The compiled BPF program, in the variant that suits the running kernel.

use aya::include_bytes_aligned;

use super::features::{Feature, Features};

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

/// aya can set a map's capacity at load time, but not its flags, so the program is built twice. The
/// second build also has the branches that do without newer helpers, and the probes that make no tail call.
pub fn for_kernel(features: Features) -> &'static [u8] {
    let needed =
        [Feature::GrowingMaps, Feature::TypedTask, Feature::TaskRegisters, Feature::TailCalls];
    if needed.into_iter().all(|feature| features.has(feature)) { PLAIN } else { COMPAT }
}

const PLAIN: &[u8] = object!("");
const COMPAT: &[u8] = object!("-compat");

#[test]
fn hash_maps_grow_only_where_the_kernel_allows_it() {
    use object::{Object, ObjectSection, ObjectSymbol};
    const HASH: u32 = 1;
    const NO_PREALLOC: u32 = 1;
    for (bytes, expected) in [(COMPAT, 0), (PLAIN, NO_PREALLOC)] {
        let elf = object::File::parse(bytes).unwrap();
        for map in ["MAPPINGS", "PAGES", "RUNTIMES", "CGROUP_FILTER"] {
            let symbol = elf.symbol_by_name(map).unwrap();
            let section = elf.section_by_index(symbol.section_index().unwrap()).unwrap();
            let definition = &section.data().unwrap()[symbol.address() as usize..][..20];
            let [kind, .., flags] = bytemuck::pod_read_unaligned::<[u32; 5]>(definition);
            assert_eq!((kind, flags), (HASH, expected), "{map}");
        }
    }
}
