//! Measures what a uprobe's hit costs on this machine, by calling functions of our own that have probes.

use std::arch::naked_asm;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

use crate::capture::{Uprobe, UprobePrograms};
use crate::os::files::open_path;
use crate::procfs::maps;

const CALLS: u32 = 32;
const BATCHES: usize = 5;

/// The kernel emulates the first instruction of this function.
#[unsafe(naked)]
extern "C" fn emulated() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("push rbx", "pop rbx", "ret");
    #[cfg(target_arch = "aarch64")]
    naked_asm!("ret");
}

/// It single-steps the first instruction of this one.
#[unsafe(naked)]
extern "C" fn stepped() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("ret");
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x9, x0", "ret");
}

const FUNCTIONS: [extern "C" fn(); 2] = [emulated, stepped];

pub fn attach(programs: &UprobePrograms) -> Result<Vec<Uprobe>> {
    let (own, _) = maps::scan(std::process::id()).context("cannot read bpfprof's own mappings")?;
    let offset = |function: &extern "C" fn()| {
        let address = *function as usize as u64;
        let mapping =
            own.mappings.iter().find(|mapping| (mapping.start..mapping.end).contains(&address))?;
        Some(address - mapping.start + mapping.file_offset)
    };
    let offsets: Vec<u64> = FUNCTIONS
        .iter()
        .map(offset)
        .collect::<Option<_>>()
        .context("cannot find bpfprof's own code")?;
    programs.attach_for_calibration(open_path("/proc/self/exe")?.as_fd(), &offsets)
}

/// Returns the seconds that a hit takes if its instruction is emulated, and if it is stepped.
pub fn measure() -> [f64; 2] {
    let cpu_seconds = || {
        let time = clock_gettime(ClockId::ThreadCPUTime);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    FUNCTIONS.map(|function| {
        let mut batches = [(); BATCHES].map(|()| {
            let start = cpu_seconds();
            (0..CALLS).for_each(|_| std::hint::black_box(function)());
            (cpu_seconds() - start) / f64::from(CALLS)
        });
        batches.sort_by(f64::total_cmp);
        batches[BATCHES / 2]
    })
}
