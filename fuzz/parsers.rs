//! The parsers of binary input that are ours and not a library's.
#![no_main]

#[path = "../profiler-user/crates/runtimes/src/jit/jitdump.rs"]
mod jitdump;
#[path = "../profiler-user/crates/binary/src/symbols/pclntab.rs"]
mod pclntab;
#[path = "../profiler-user/crates/runtimes/src/jit/perf_map.rs"]
mod perf_map;
#[path = "../profiler-user/crates/binary/src/symbols/plt.rs"]
mod plt;
#[path = "../profiler-user/crates/runtimes/src/jit/symbol.rs"]
mod symbol;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    perf_map::parse(bytes);
    if let Some(header) = jitdump::JitdumpHeader::parse(bytes) {
        header
            .symbols(&bytes[jitdump::HEADER_BYTES..], header.first_record + header.id.len() as u64);
    }
    plt::x86_64(bytes, u64::MAX - 64, 16);
    plt::arm64(bytes, u64::MAX - 64);
    if let Some(table) = pclntab::Pclntab::parse(bytes) {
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
