//! Tells the BPF program which runtimes a process has, and loads a runtime's own program when that
//! runtime is first seen.

use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{HashMap, MapData};
use lru::LruCache;
use profiler_ebpf::abi::{
    EVERY_RUNTIME, MAX_RUNTIME_PROCESSES, MAX_RUNTIMES, ProcessRuntimes, RuntimeInstance,
};
use profiler_ebpf::unwind::runtimes::program_name;

use super::linker::Linker;
use super::loading::take_map;
use super::probes::EntryPoint;
use super::syscall::{self, ProgramKind};
use crate::os::capabilities;

type RuntimesBytes = [u8; size_of::<ProcessRuntimes>()];

/// Which types of probe make tail calls to a runtime's program.
pub struct TailCallers {
    pub entry: EntryPoint,
    /// The name of each type's array of programs.
    pub arrays: Vec<(&'static str, ProgramKind)>,
}

pub struct RuntimePrograms {
    linker: Arc<Linker>,
    callers: TailCallers,
    /// The indexes of the programs that have been loaded, or that the kernel has refused.
    tried: Vec<u32>,
    runtimes_map: HashMap<MapData, u32, RuntimesBytes>,
    /// The pids in `runtimes_map`.
    published: LruCache<u32, ()>,
}

impl RuntimePrograms {
    pub(super) fn take(ebpf: &mut Ebpf, linker: Arc<Linker>, callers: TailCallers) -> Result<Self> {
        Ok(Self {
            runtimes_map: take_map(ebpf, "RUNTIMES")?.try_into()?,
            linker,
            callers,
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

    fn load(&self, index: u32) -> Result<()> {
        let (TailCallers { entry, arrays }, name) = (&self.callers, program_name(index));
        if !arrays.is_empty() {
            let _raised = capabilities::raise();
            let function = entry.of(&format!("{name}_entry"));
            let programs = self
                .linker
                .load(&Vec::from_iter(arrays.iter().map(|(_, kind)| (function.as_str(), *kind))))?;
            for ((array, _), program) in arrays.iter().zip(programs) {
                syscall::insert_descriptor(self.linker.map(array)?, index, program.as_fd())?;
            }
            log::debug!("loaded the BPF program of the runtime {name}");
        }
        Ok(())
    }
}
