//! The BPF program. [`probes`] has the entry points that take samples. Each of them asks [`filter`]
//! whether the task is wanted, fills in a [`record`], and has [`stack`] walk the stacks and send
//! the result through [`ring`].
//!
//! This folder is licensed MIT OR GPL-2.0-only, because the kernel allows only GPL-compatible
//! programs to call its stack helpers.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

/// Reads one field of [`CONFIG`]. The read is volatile, so that the compiler does not fold in the
/// zeros that userspace replaces at load time.
macro_rules! config {
    ($($field:tt)+) => {
        $crate::verifier::read_once(&$crate::CONFIG.$($field)+)
    };
}

#[macro_use]
mod verifier;

mod arch;
mod filter;
mod kernel;
mod log;
mod probes;
mod record;
mod ring;
mod stack;
mod task;

use profiler_ebpf::abi::Config;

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
