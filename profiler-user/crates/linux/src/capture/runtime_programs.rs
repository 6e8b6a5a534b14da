//! Tells the BPF program which runtimes a process has, and loads a runtime's own program when that
//! runtime is first seen.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{HashMap, MapData, ProgramArray};
use aya::programs::PerfEvent;
use lru::LruCache;
use profiler_ebpf::abi::{
    EVERY_RUNTIME, MAX_RUNTIME_PROCESSES, MAX_RUNTIMES, ProcessRuntimes, RuntimeInstance,
};
use profiler_ebpf::unwind::runtimes::program_name;

use super::loading::{self, refused, take_map};
use super::probes::EntryPoint;
use crate::os::capabilities;

type RuntimesBytes = [u8; size_of::<ProcessRuntimes>()];

/// Which types of probe make tail calls to a runtime's program.
#[derive(Clone, Copy)]
pub struct TailCallers {
    pub entry: EntryPoint,
    pub perf_events: bool,
    pub tracepoints: bool,
}

pub struct RuntimePrograms {
    ebpf: Arc<Mutex<Ebpf>>,
    entry: EntryPoint,
    for_perf_events: Option<ProgramArray<MapData>>,
    for_tracepoints: Option<ProgramArray<MapData>>,
    /// The indexes of the programs that have been loaded, or that the kernel has refused.
    tried: Vec<u32>,
    runtimes_map: HashMap<MapData, u32, RuntimesBytes>,
    /// The pids in `runtimes_map`.
    published: LruCache<u32, ()>,
}

impl RuntimePrograms {
    pub(super) fn take(shared: &Arc<Mutex<Ebpf>>, callers: TailCallers) -> Result<Self> {
        let ebpf = &mut shared.lock().unwrap_or_else(PoisonError::into_inner);
        let mut array = |is_used: bool, name| {
            is_used.then(|| anyhow::Ok(take_map(ebpf, name)?.try_into()?)).transpose()
        };
        Ok(Self {
            for_perf_events: array(callers.perf_events, "PERF_EVENT_RUNTIMES")?,
            for_tracepoints: array(callers.tracepoints, "TRACEPOINT_RUNTIMES")?,
            runtimes_map: take_map(ebpf, "RUNTIMES")?.try_into()?,
            ebpf: shared.clone(),
            entry: callers.entry,
            tried: Vec::new(),
            published: LruCache::sparse(
                const { NonZeroUsize::new(MAX_RUNTIME_PROCESSES as usize).unwrap() },
            ),
        })
    }

    /// If this fails, the process is walked natively, and the summary's `runtimes` shows that its
    /// samples lack the runtime's frames. Returns the pid of a process that had to make room.
    pub fn publish(&mut self, pid: u32, found: &[RuntimeInstance]) -> Option<u32> {
        let program = if let [only] = found { only.walker } else { EVERY_RUNTIME };
        let mut instances = [RuntimeInstance::default(); MAX_RUNTIMES];
        instances.iter_mut().zip(found).for_each(|(slot, instance)| *slot = *instance);
        let evicted = self.published.push(pid, ()).map(|(old, ())| old).filter(|old| *old != pid);
        if let Some(oldest) = evicted {
            let _ = self.runtimes_map.remove(&oldest);
        }
        let value = ProcessRuntimes { process_key: 0, program: program.into(), instances };
        let _ = self.runtimes_map.insert(pid, bytemuck::cast::<_, RuntimesBytes>(value), 0);
        self.load_once(program);
        evicted
    }

    pub fn load_once(&mut self, program: u32) {
        if !self.tried.contains(&program) {
            self.tried.push(program);
            if let Err(error) = self.load(program) {
                log::warn!("cannot load the BPF program {}: {error:#}", program_name(program));
            }
        }
    }

    pub fn retract(&mut self, pid: u32) {
        if self.published.pop(&pid).is_some() {
            // This fails only if inserting the entry did.
            let _ = self.runtimes_map.remove(&pid);
        }
    }

    fn load(&mut self, index: u32) -> Result<()> {
        let (_raised, name) = (capabilities::raise(), program_name(index));
        let ebpf = &mut self.ebpf.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(array) = &mut self.for_perf_events {
            let program = ebpf.program_mut(&self.entry.of(&format!("{name}_perf_event")));
            let program: &mut PerfEvent = program.context("no such program")?.try_into()?;
            program.load().map_err(refused)?;
            array.set(index, program.fd()?, 0)?;
            log::debug!("loaded the BPF program of the runtime {name}");
        }
        if let Some(array) = &mut self.for_tracepoints {
            let program = loading::load(ebpf, &self.entry.of(&format!("{name}_tracepoint")))?;
            array.set(index, program.fd()?, 0)?;
        }
        Ok(())
    }
}
