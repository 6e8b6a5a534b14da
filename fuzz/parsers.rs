//! The parsers of binary input that are ours and not a library's.
#![no_main]

#[path = "../profiler-user/src/jit/dump.rs"]
mod dump;
#[path = "../profiler-user/src/jit/entry.rs"]
mod entry;
#[path = "../profiler-user/crates/binary/src/symbols/pclntab.rs"]
mod pclntab;
#[path = "../profiler-user/src/jit/perf_map.rs"]
mod perf_map;
#[path = "../profiler-user/crates/binary/src/symbols/plt.rs"]
mod plt;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    perf_map::parse(bytes);
    if let Some(header) = dump::Header::parse(bytes) {
        header.entries(&bytes[dump::HEADER_BYTES..], header.first_record + header.id.len() as u64);
    }
    plt::x86_64(bytes, u64::MAX - 64, 16);
    plt::arm64(bytes, u64::MAX - 64);
    if let Some(table) = pclntab::Table::parse(bytes) {
        table.is_function_data(bytes);
        if let Some(function) = table.function(0) {
            let sizes = function.frame_sizes().count();
            std::hint::black_box((sizes, function.is_outermost(), function.switches_stacks()));
        }
        for offset in 0..64 {
            let calls = table.find(table.text_start.wrapping_add(offset), Some(bytes));
            assert!(calls.is_none_or(|calls| !calls.is_empty()));
        }
    }
});
