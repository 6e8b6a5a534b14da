//! Has the kernel name one of its own addresses. Userspace runs this by hand, for the few hundred
//! addresses that were sampled, and so is spared all of `/proc/kallsyms`.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::wire::DESCRIPTION_BYTES;

#[map]
static DESCRIPTION: Array<[u8; DESCRIPTION_BYTES]> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[unsafe(link_section = ".rodata")]
static FORMAT: [u8; 4] = *b"%pS\0";

#[raw_tracepoint]
fn describe(context: RawTracePointContext) -> u32 {
    let Some(text) = DESCRIPTION.get_ptr_mut(0) else { return 0 };
    let mut address: u64 = context.arg(0);
    // SAFETY: the text has the size that is given, and the format takes one word.
    unsafe {
        generated::bpf_snprintf(
            text.cast(),
            DESCRIPTION_BYTES as u32,
            FORMAT.as_ptr().cast(),
            &raw mut address,
            8,
        )
    };
    0
}
