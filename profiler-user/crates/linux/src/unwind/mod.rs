//! Runs the userspace unwinder on a thread. It finishes the walks that the BPF program deferred, and
//! gives the program the mappings and unwind tables that they needed. Only a worker process compiles
//! tables.

mod published;
mod table_source;
pub mod worker;

use std::sync::Arc;

use bpfprof_binary::unwind::HOST_ISA;
use bpfprof_pipeline::FileId;
use bpfprof_pipeline::unwind::finish_walk;
use profiler_ebpf::abi::{PAGE_BYTES, jit_code, page_key};
use profiler_ebpf::unwind::Rule;

use crate::capture::KernelTables;
use crate::files::{AddressSpace, HeldFile, Region};
use crate::os::limits::Limit;
use crate::os::threads;
use crate::worker::WorkerThread;
use published::{DeferredWalk, PublishedMappings};
use table_source::TableSource;

pub(crate) type UnwindRequest = bpfprof_pipeline::unwind::UnwindRequest<Arc<HeldFile>>;

pub(crate) enum UnwinderCommand {
    /// Finishes a sample's walk, and hands the request back.
    Unwind(UnwindRequest),
    /// Removes a process's mappings from the BPF program.
    Retract { pid: u32 },
    /// Has the worker close these files.
    Close(Vec<FileId>),
}

pub(crate) type UnwinderThread = WorkerThread<UnwinderCommand, UnwindRequest>;

/// Starts the thread and its worker. Call this before a command is launched, or the worker would be
/// taken for that command.
pub(crate) fn start(tables: KernelTables) -> Result<UnwinderThread, Limit> {
    let unwinder =
        Unwinder { tables, source: TableSource::new(), published: PublishedMappings::new() };
    WorkerThread::start("unwind", unwinder, Unwinder::handle, |unwinder| unwinder.source.finish())
}

struct Unwinder {
    tables: KernelTables,
    source: TableSource,
    published: PublishedMappings,
}

impl Unwinder {
    fn handle(&mut self, command: UnwinderCommand) -> Option<UnwindRequest> {
        match command {
            UnwinderCommand::Unwind(mut request) => {
                threads::catch_panic(|| self.unwind(&mut request));
                return Some(request);
            }
            UnwinderCommand::Retract { pid } => {
                self.published.remove(pid);
                self.tables.retract(pid);
            }
            UnwinderCommand::Close(files) => self.source.close(&files),
        }
        None
    }

    fn unwind(&mut self, request: &mut UnwindRequest) {
        let (sample, mappings) = (request.sample(), request.mappings.clone());
        let Some(snapshot) = &sample.stack_snapshot else { return };
        let mut walk = DeferredWalk {
            pid: sample.header.pid,
            had_mappings: sample.header.mappings_sequence != 0,
            generation: snapshot.header.generation,
            region_starts: Vec::new(),
        };
        finish_walk(HOST_ISA, request, |region, address| {
            walk.region_starts.push(region.start);
            self.rule(walk.pid, &mappings.space, region, address)
        });
        if let Some(update) = self.published.update(&walk, &mappings, &mut self.source) {
            self.tables.publish(walk.pid, &update);
        }
    }

    /// Returns the rule for an address, and compiles the table of its page if there is none yet.
    fn rule(&mut self, pid: u32, space: &AddressSpace, region: &Region, address: u64) -> Rule {
        let (tables_id, start_offset) = self.source.tables_of(pid, space, region);
        if [jit_code::PLAIN, jit_code::ON_OWN_STACK].contains(&tables_id) {
            return Rule::for_jit_code(tables_id);
        }
        let offset = start_offset.wrapping_add(address - region.start);
        let key = page_key(tables_id, offset);
        self.tables.rule(key, offset % PAGE_BYTES).unwrap_or_else(|| {
            let rules = self.source.page(tables_id, region.file.as_ref(), offset / PAGE_BYTES);
            self.tables.add_page(key, &rules);
            self.tables.rule(key, offset % PAGE_BYTES).unwrap_or_default()
        })
    }
}
