//! The kernel's filter by task id, mapped into our memory.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::Result;
use aya::maps::MapData;
use memmap2::{MmapOptions, MmapRaw};
use profiler_ebpf::config::{MARKS_PER_ENTRY, mark};

use crate::target::{Target, procfs};

pub struct Marks(MmapRaw);

impl Marks {
    /// How many entries the map needs.
    pub fn entries(target: &Target) -> u32 {
        let filters = target.selects_ids() || !target.request.names.is_empty();
        let ids =
            if filters { super::host::sysctl("kernel.pid_max").unwrap_or(1 << 22) } else { 1 };
        (ids as u32).div_ceil(MARKS_PER_ENTRY)
    }

    /// Marks the tasks that run now. The tracepoints, already attached, see to later ones.
    pub fn new(map: &MapData, target: &Target) -> Result<Self> {
        let length = (Self::entries(target) * MARKS_PER_ENTRY) as usize;
        let marks = Self(MmapOptions::new().len(length).map_raw(map.fd().as_fd().as_raw_fd())?);
        let request = &target.request;
        request.pids.iter().for_each(|pid| marks.add(*pid, mark::PROCESS));
        request.tids.iter().for_each(|tid| marks.add(*tid, mark::THREAD));
        if !request.names.is_empty() {
            let named =
                procfs::pids().into_iter().filter(|pid| procfs::has_name(*pid, &request.names));
            named.for_each(|pid| marks.add(pid, mark::NAMED));
        }
        Ok(marks)
    }

    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the mapping lives as long as we do, and the kernel writes it a byte at a time.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len()) }
    }

    fn add(&self, id: u32, marks: u8) {
        if let Some(byte) = self.bytes().get(id as usize) {
            byte.fetch_or(marks, Ordering::Relaxed);
        }
    }

    /// Whether the process is a target by its id, or descends from one.
    pub fn is_target(&self, pid: u32) -> bool {
        let marks = self.bytes().get(pid as usize).map_or(0, |byte| byte.load(Ordering::Relaxed));
        marks & (mark::PROCESS | mark::ARMED) != 0
    }

    /// The process that `launch` starts is sampled from its exec on.
    pub fn sample_child<T>(&self, launch: impl FnOnce() -> T) -> T {
        let us = std::process::id();
        self.add(us, mark::LAUNCHER);
        let child = launch();
        if let Some(byte) = self.bytes().get(us as usize) {
            byte.fetch_and(!mark::LAUNCHER, Ordering::Relaxed);
        }
        child
    }
}
