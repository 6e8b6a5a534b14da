//! The BPF program's filter by process, thread and name, mapped into our memory.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::Result;
use aya::maps::MapData;
use memmap2::{MmapOptions, MmapRaw};
use profiler_ebpf::abi::{PIDS_PER_ENTRY, pid_filter};

use crate::filter::Target;

pub struct PidFilter(MmapRaw);

impl PidFilter {
    /// How many entries the map needs.
    pub fn entries(target: &Target) -> u32 {
        let filters = target.selects_ids() || !target.request.names.is_empty();
        let ids =
            if filters { crate::preflight::sysctl("kernel.pid_max").unwrap_or(1 << 22) } else { 1 };
        (ids as u32).div_ceil(PIDS_PER_ENTRY)
    }

    /// Adds the targets that are running now. The tracepoints, which must already be attached, add
    /// later ones.
    pub fn new(map: &MapData, target: &Target) -> Result<Self> {
        let length = (map.info()?.max_entries() * PIDS_PER_ENTRY) as usize;
        let filter = Self(MmapOptions::new().len(length).map_raw(map.fd().as_fd().as_raw_fd())?);
        let request = &target.request;
        request
            .with_children(&request.pids)
            .iter()
            .for_each(|pid| filter.add(*pid, pid_filter::PROCESS));
        request.tids.iter().for_each(|tid| filter.add(*tid, pid_filter::THREAD));
        let named = request.with_children(&request.running_with_name());
        named.iter().for_each(|pid| filter.add(*pid, pid_filter::NAME_MATCHED));
        Ok(filter)
    }

    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the mapping lives as long as we do, and the kernel writes it a byte at a time.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len()) }
    }

    fn add(&self, id: u32, bits: u8) {
        if let Some(byte) = self.bytes().get(id as usize) {
            byte.fetch_or(bits, Ordering::Relaxed);
        }
    }

    /// Whether the process is a target by its id, or descends from one.
    pub fn is_target(&self, pid: u32) -> bool {
        self.has_any(pid, pid_filter::PROCESS | pid_filter::ENABLE_ON_EXEC)
    }

    pub fn has_matched_name(&self, pid: u32) -> bool {
        self.has_any(pid, pid_filter::NAME_MATCHED)
    }

    fn has_any(&self, id: u32, bits: u8) -> bool {
        self.bytes().get(id as usize).is_some_and(|byte| byte.load(Ordering::Relaxed) & bits != 0)
    }

    /// Calls `launch`, and has the process that it starts sampled from its exec on.
    pub fn sample_child<T>(&self, launch: impl FnOnce() -> T) -> T {
        let own_pid = std::process::id();
        self.add(own_pid, pid_filter::LAUNCHER);
        let child = launch();
        if let Some(byte) = self.bytes().get(own_pid as usize) {
            byte.fetch_and(!pid_filter::LAUNCHER, Ordering::Relaxed);
        }
        child
    }
}
