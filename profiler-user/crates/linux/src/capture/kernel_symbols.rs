//! Has the kernel look up the symbols of its own addresses, and lists its modules.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::Map;
use bpfprof_pipeline::kernel::KernelModule;
use bpfprof_profile::text::until_nul;
use memmap2::{MmapOptions, MmapRaw};
use profiler_ebpf::abi::KERNEL_SYMBOL_BYTES;

use super::kallsyms::Kallsyms;
use super::{loading, syscall};
use crate::procfs;

pub enum KernelSymbolLookup {
    ByProgram {
        program: OwnedFd,
        text: MmapRaw,
    },
    /// The copy is made again when a module is loaded that is not among `modules`.
    ByCopy {
        symbols: Kallsyms,
        modules: Vec<KernelModule>,
    },
}

impl KernelSymbolLookup {
    pub(super) fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let program = loading::load(ebpf, "kernel_symbol")?.fd()?.as_fd().try_clone_to_owned()?;
        let Map::Array(map) = ebpf.map("KERNEL_SYMBOL").context("no map KERNEL_SYMBOL")? else {
            bail!("the map KERNEL_SYMBOL is of the wrong type")
        };
        let text =
            MmapOptions::new().len(KERNEL_SYMBOL_BYTES).map_raw(map.fd().as_fd().as_raw_fd())?;
        Ok(Self::ByProgram { program, text })
    }

    pub(super) fn from_kallsyms() -> Self {
        Self::ByCopy { modules: read_modules(), symbols: Kallsyms::read() }
    }

    /// Returns the loaded modules. A module whose address is not shown is left out, and its frames are
    /// counted as unsymbolized.
    pub fn loaded_modules(&mut self) -> Vec<KernelModule> {
        let loaded = read_modules();
        if let Self::ByCopy { symbols, modules } = self
            && !loaded.iter().all(|module| modules.contains(module))
        {
            (*symbols, *modules) = (Kallsyms::read(), loaded.clone());
        }
        loaded
    }

    /// Returns what the kernel prints for the address: `name+0x10/0x80 [module]`, or a bare number.
    /// If the program cannot be run, the frame is counted as unsymbolized.
    pub fn look_up(&self, address: u64) -> Option<String> {
        let (program, text) = match self {
            Self::ByProgram { program, text } => (program, text),
            Self::ByCopy { symbols, .. } => return symbols.look_up(address),
        };
        syscall::run(program.as_fd(), address).ok()?;
        // SAFETY: the mapping is this long, and is written only during the run above.
        Some(until_nul(unsafe { std::slice::from_raw_parts(text.as_ptr(), text.len()) }))
    }
}

fn read_modules() -> Vec<KernelModule> {
    procfs::read("/proc/modules").unwrap_or_default().lines().filter_map(parse_module).collect()
}

/// Parses a line of `/proc/modules`. The kernel writes it, so `None` only means an unknown format.
fn parse_module(line: &str) -> Option<KernelModule> {
    let fields = Vec::from_iter(line.split(' '));
    let start = u64::from_str_radix(fields.get(5)?.strip_prefix("0x")?, 16).ok()?;
    let end = start.checked_add(fields[1].parse().ok()?)?;
    Some(KernelModule { name: format!("[{}]", fields[0]), addresses: start..end })
}

#[test]
fn a_module_has_its_name_in_brackets_and_its_addresses() {
    let module = parse_module("nvme 256 2 - Live 0x5000 (E)").unwrap();
    assert_eq!((&*module.name, module.addresses), ("[nvme]", 0x5000..0x5100));
    assert_eq!(parse_module("nvme 256 2 - Live"), None);
}
