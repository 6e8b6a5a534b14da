//! The tracepoints that follow threads off the CPU.

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData};
use profiler_ebpf::wire::{Blocked, Followed};

use super::loading::{attach, take_map};

pub struct Switches {
    following: Array<MapData, u32>,
    threads: HashMap<MapData, u64, [u8; size_of::<Followed>()]>,
}

impl Switches {
    pub fn attach(ebpf: &mut Ebpf) -> Result<Self> {
        attach(ebpf, "on_wakeup", "sched_wakeup")?;
        attach(ebpf, "on_switch", "sched_switch")?;
        let mut take = |name| take_map(ebpf, name);
        Ok(Self {
            following: take("FOLLOWING")?.try_into()?,
            threads: take("THREADS")?.try_into()?,
        })
    }

    pub fn follow(&mut self, is_wanted: impl Fn(u32) -> bool) {
        for cpu in 0..self.following.len() {
            let _ = self.following.set(cpu, u32::from(is_wanted(cpu)), 0);
        }
    }

    /// Every living thread, with those that are off the CPU as if they had come back at `end`.
    pub fn threads(&self, end: u64) -> Vec<Blocked> {
        let thread = |(_, bytes): (u64, [u8; size_of::<Followed>()])| {
            let mut blocked = bytemuck::pod_read_unaligned::<Followed>(&bytes).blocked;
            blocked.come_back(end);
            blocked
        };
        self.threads.iter().flatten().map(thread).collect()
    }
}
