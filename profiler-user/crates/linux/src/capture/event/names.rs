//! perf's names for the events that are the same on every machine, and its spelling of raw codes.

use std::borrow::Cow;

use perf_event_open_sys::bindings as sys;

/// What `perf_event_open` needs to know which event is meant.
#[derive(Clone, Debug, PartialEq)]
pub struct EventCode {
    pub name: Cow<'static, str>,
    pub kind: u32,
    pub config: [u64; 3],
}

/// The names of each event, at the index that is its number. The first name is the one that is shown.
const HARDWARE: [&str; 10] = [
    "cycles cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend idle-cycles-frontend",
    "stalled-cycles-backend idle-cycles-backend",
    "ref-cycles",
];
const SOFTWARE: [&str; 9] = [
    "cpu-clock",
    "task-clock",
    "page-faults faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
];
const CACHES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];
/// The names of each operation's accesses and of its misses.
const OPERATIONS: [[&str; 2]; 3] =
    [["loads", "load-misses"], ["stores", "store-misses"], ["prefetches", "prefetch-misses"]];

/// Returns each spelling, with its event.
pub fn all() -> Vec<(String, EventCode)> {
    let code = |name: &str, kind, number| EventCode {
        name: name.to_owned().into(),
        kind,
        config: [number, 0, 0],
    };
    let mut events = Vec::new();
    for (kind, list) in
        [(sys::PERF_TYPE_HARDWARE, &HARDWARE[..]), (sys::PERF_TYPE_SOFTWARE, &SOFTWARE)]
    {
        for (number, names) in (0..).zip(list) {
            let shown = names.split(' ').next().unwrap_or_default();
            events.extend(names.split(' ').map(|name| (name.into(), code(shown, kind, number))));
        }
    }
    for (cache_number, cache) in (0..).zip(CACHES) {
        for (index, operation) in (0..).zip(OPERATIONS.as_flattened()) {
            let (name, number) = (
                format!("{cache}-{operation}"),
                cache_number | (index / 2) << 8 | (index % 2) << 16,
            );
            events.push((name.clone(), code(&name, sys::PERF_TYPE_HW_CACHE, number)));
        }
    }
    events
}

pub fn find(name: &str) -> Option<EventCode> {
    let digits = name.strip_prefix('r').map(|digits| digits.trim_start_matches("0x"));
    match digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
        Some(raw) => Some(EventCode {
            name: name.to_owned().into(),
            kind: sys::PERF_TYPE_RAW,
            config: [raw, 0, 0],
        }),
        None => all()
            .into_iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name))
            .map(|(_, code)| code),
    }
}

#[test]
fn names_have_the_kernels_numbers() {
    let miss = sys::PERF_COUNT_HW_CACHE_RESULT_MISS << 16;
    for (name, kind, number) in [
        ("ref-cycles", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_REF_CPU_CYCLES),
        ("branch-misses", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_BRANCH_MISSES),
        ("major-faults", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_PAGE_FAULTS_MAJ),
        ("LLC-load-misses", sys::PERF_TYPE_HW_CACHE, sys::PERF_COUNT_HW_CACHE_LL | miss),
        (
            "dTLB-stores",
            sys::PERF_TYPE_HW_CACHE,
            sys::PERF_COUNT_HW_CACHE_DTLB | sys::PERF_COUNT_HW_CACHE_OP_WRITE << 8,
        ),
        ("r01c2", sys::PERF_TYPE_RAW, 0x1c2),
    ] {
        assert_eq!(
            find(name).map(|code| (code.kind, code.config[0])),
            Some((kind, number.into())),
            "{name}"
        );
    }
}
