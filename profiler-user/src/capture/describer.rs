//! Asks the kernel what one of its addresses is.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::Map;
use bpfprof_profile::text::until_nul;
use memmap2::{MmapOptions, MmapRaw};
use profiler_ebpf::wire::DESCRIPTION_BYTES;

use super::{loading, syscall};

pub struct Describer {
    program: OwnedFd,
    text: MmapRaw,
}

impl Describer {
    pub(super) fn take(ebpf: &mut Ebpf) -> Result<Self> {
        let program = loading::load(ebpf, "describe")?.fd()?.as_fd().try_clone_to_owned()?;
        let Map::Array(map) = ebpf.map("DESCRIPTION").context("no map of descriptions")? else {
            bail!("the map of descriptions is of the wrong type")
        };
        let text =
            MmapOptions::new().len(DESCRIPTION_BYTES).map_raw(map.fd().as_fd().as_raw_fd())?;
        Ok(Self { program, text })
    }

    /// As the kernel prints it: `name+0x10/0x80 [module]`, or a bare number.
    pub fn describe(&self, address: u64) -> Option<String> {
        syscall::run(self.program.as_fd(), address).ok()?;
        // SAFETY: the mapping is this long, and is written only during the run above.
        Some(until_nul(unsafe { std::slice::from_raw_parts(self.text.as_ptr(), self.text.len()) }))
    }
}
