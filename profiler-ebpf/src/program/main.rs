//! The BPF program. `sample` runs on each perf event; the tracepoints in `marks` keep its filter
//! current. Licensed MIT OR GPL-2.0-only: the kernel lends its stack helpers to GPL code alone.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

/// One field of [`CONFIG`]. The volatile read keeps the compiler from folding in the zeros below.
macro_rules! config {
    ($($field:tt)+) => {
        $crate::kernel::fresh(&$crate::CONFIG.$($field)+)
    };
}

mod arch;
mod cgroup;
mod describe;
mod interpreters;
mod interrupts;
mod kernel;
mod marks;
mod record;
mod ring;
mod rules;
mod sample;
mod switches;
mod task;
mod walk;
mod window;

use profiler_ebpf::config::Config;

#[unsafe(no_mangle)]
// SAFETY: `Config` is `Zeroable`.
static CONFIG: Config = unsafe { core::mem::zeroed() };

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that could panic never loads.
    loop {}
}
