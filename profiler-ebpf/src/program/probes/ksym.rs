//! Has the kernel look up the symbol for one of its own addresses. This program is never attached:
//! userspace runs it with `BPF_PROG_RUN` for the few hundred addresses that were sampled, and so
//! does not have to read all of `/proc/kallsyms`.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::abi::KERNEL_SYMBOL_BYTES;

#[map]
static KERNEL_SYMBOL: Array<[u8; KERNEL_SYMBOL_BYTES]> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[unsafe(link_section = ".rodata")]
static FORMAT: [u8; 4] = *b"%pS\0";

#[raw_tracepoint]
fn kernel_symbol(context: RawTracePointContext) -> u32 {
    let Some(text) = KERNEL_SYMBOL.get_ptr_mut(0) else { return 0 };
    let mut address: u64 = context.arg(0);
    // SAFETY: the text has the size that is given, and the format takes one word.
    unsafe {
        generated::bpf_snprintf(
            text.cast(),
            KERNEL_SYMBOL_BYTES as u32,
            FORMAT.as_ptr().cast(),
            &raw mut address,
            8,
        )
    };
    0
}
