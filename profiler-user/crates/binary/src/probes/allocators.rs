//! Knows the functions of allocators by their names.

use std::collections::BTreeMap;

use super::{Function, Role};

/// What a build may put before each name. Rust's jemalloc crate uses `_rjem_`.
const PREFIXES: [&str; 4] = ["je_", "_rjem_", "tc_", "mi_"];

/// A function that tells a family of allocators, and that family.
const FAMILIES: [(&str, &str); 6] = [
    ("mallocx", "jemalloc"),
    ("je_mallocx", "jemalloc"),
    ("_rjem_mallocx", "jemalloc"),
    ("tc_malloc", "tcmalloc"),
    ("TCMallocInternalMalloc", "tcmalloc"),
    ("mi_free", "mimalloc"),
];

fn role_in_c(name: &str) -> Option<Role> {
    let unprefixed = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix));
    Some(match unprefixed.unwrap_or(name) {
        "malloc" | "mallocx" | "valloc" | "pvalloc" => Role::Malloc,
        "calloc" => Role::Calloc,
        "realloc" | "rallocx" => Role::Realloc,
        // It frees its block even if it fails.
        "reallocf" => Role::Free,
        "reallocarray" => Role::ReallocArray,
        "memalign" | "aligned_alloc" => Role::Memalign,
        "posix_memalign" => Role::PosixMemalign,
        "free" | "cfree" | "free_sized" | "free_aligned_sized" | "dallocx" | "sdallocx" => {
            Role::Free
        }
        // Without a prefix, the rest could be any program's own functions.
        _ if unprefixed.is_none() => return None,
        "zalloc" | "malloc_small" | "zalloc_small" | "malloc_aligned" | "zalloc_aligned" => {
            Role::Malloc
        }
        "mallocn" | "calloc_aligned" => Role::Calloc,
        "rezalloc" | "realloc_aligned" | "rezalloc_aligned" => Role::Realloc,
        "reallocn" | "recalloc" | "recalloc_aligned" => Role::ReallocArray,
        "free_size" | "free_aligned" | "free_size_aligned" => Role::Free,
        _ => return None,
    })
}

/// Recognizes the global `new` and `delete`, but not their placement forms, which take a second pointer.
fn role_of_operator(name: &str) -> Option<Role> {
    let (role, rest) = match name.split_at_checked(4)? {
        ("_Znw" | "_Zna", rest) => (Role::Malloc, rest.strip_prefix('m')?),
        ("_Zdl" | "_Zda", rest) => (Role::Free, rest.strip_prefix("Pv")?.trim_start_matches('m')),
        _ => return None,
    };
    matches!(rest.trim_start_matches("St11align_val_t"), "" | "RKSt9nothrow_t").then_some(role)
}

/// Returns the allocator's family, and the role of each of its functions by its address.
pub fn find(functions: &[Function]) -> (&'static str, BTreeMap<u64, Role>) {
    let has = |name: &str| functions.iter().any(|function| function.name == name);
    let with_roles = |role_of: fn(&str) -> Option<Role>| {
        let plain = functions.iter().filter(|function| !function.is_ifunc);
        plain.filter_map(move |function| Some((function.address, role_of(function.name)?)))
    };
    let mut entries = BTreeMap::from_iter(with_roles(role_in_c));
    let frees = entries.values().filter(|role| **role == Role::Free).count();
    if frees == 0 || frees == entries.len() {
        return Default::default();
    }
    let family =
        FAMILIES.iter().find(|(function, _)| has(function)).map_or("", |(_, family)| family);
    // Beside libc's allocator, the operators are those of the C++ library, which call it.
    if !family.is_empty() || !has("__libc_start_main") {
        entries.extend(with_roles(role_of_operator));
    }
    (family, entries)
}

#[test]
fn only_the_operators_that_allocate_are_probed() {
    let allocating = ["_Znwm", "_ZnamRKSt9nothrow_t", "_ZnwmSt11align_val_tRKSt9nothrow_t"];
    assert_eq!(allocating.map(role_of_operator), [Some(Role::Malloc); 3]);
    assert_eq!(
        ["_ZdlPv", "_ZdaPvm", "_ZdlPvmSt11align_val_t"].map(role_of_operator),
        [Some(Role::Free); 3]
    );
    assert_eq!(
        ["_ZnwmPv", "_ZdlPvS_", "_Znwm.cold", "_ZnwmR5Arena"].map(role_of_operator),
        [None; 4]
    );
    assert_eq!(
        ["mi_zalloc", "zalloc", "mi_heap_malloc"].map(role_in_c),
        [Some(Role::Malloc), None, None]
    );
}
