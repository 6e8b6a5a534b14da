//! This machine as the pipeline's host.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use bpfprof_pipeline::address_space::ProcessChange;
use bpfprof_pipeline::kernel::KernelModule;
use bpfprof_pipeline::{
    FileId, Host, JitModule, JitProcessId, JitSymbols, Mapping, RawSample, SampledWait,
    ServiceName, SymbolResponse,
};
use bpfprof_profile::{Id, Location};

use crate::capture::{KernelSymbolLookup, Program, TrackedThreads};
use crate::files::{AddressSpace, HeldFile, OpenFiles};
use crate::jit::{JitOptions, JitTracker};
use crate::os::clock;
use crate::procfs::service_names::ServiceNameReader;
use crate::symbols::{SymbolQueue, Symbolizer};
use crate::unwind::{self, UnwindRequest, UnwinderCommand, UnwinderThread};
use crate::worker::StoppingWorker;

pub struct LinuxHost {
    pub files: OpenFiles,
    pub jit: JitTracker,
    kernel_symbols: KernelSymbolLookup,
    tracked_threads: Option<TrackedThreads>,
    /// This is `None` if no stack is walked by tables, and after it has been stopped.
    unwinder: Option<UnwinderThread>,
    walks_runtimes: bool,
    has_seen_runtime: bool,
    /// Whether the runtime of a dormant process waits for that process's first sample. Most hosts have idle daemons in
    /// Python or Perl, and loading a runtime's program takes as long as all the rest of the start.
    pub skips_dormant: bool,
    service_names: Option<ServiceNameReader>,
    pub symbols: SymbolQueue,
    /// The responses that were collected when the unwinder was stopped.
    last_unwound: Vec<UnwindRequest>,
}

impl LinuxHost {
    pub fn new(
        program: &mut Program,
        symbolizer: Symbolizer,
        jit: JitOptions,
        wants_service_names: bool,
    ) -> anyhow::Result<Self> {
        let walks_runtimes = program.walks_by_tables;
        let start = |tables| unwind::start(tables, jit.keep_code, walks_runtimes);
        Ok(Self {
            kernel_symbols: program.kernel_symbol_lookup()?,
            files: OpenFiles::new(),
            jit: JitTracker::new(jit, walks_runtimes),
            walks_runtimes,
            tracked_threads: program
                .off_cpu
                .as_ref()
                .map(|probes| probes.tracked_threads())
                .transpose()?,
            unwinder: program.tables.take().map(start).transpose()?,
            has_seen_runtime: false,
            skips_dormant: false,
            service_names: wants_service_names.then(ServiceNameReader::start).transpose()?,
            symbols: SymbolQueue::new(symbolizer),
            last_unwound: Vec::new(),
        })
    }

    /// Whether the BPF program takes the steps of runtimes, as it does under `--unwind auto`.
    pub fn walks_runtimes(&self) -> bool {
        self.walks_runtimes
    }

    /// Has the workers close their copies of files. The symbolizer has seen only those that are
    /// `symbolized`.
    pub fn close_in_workers(&self, files: Vec<FileId>, symbolized: &[FileId]) {
        self.symbols.forget(symbolized);
        self.tell_unwinder(UnwinderCommand::Close(files));
    }

    /// Frees the unwind tables of these pages of files, and the debug info that has not been needed since the last call.
    pub fn evict_cold(&self, pages: Vec<(FileId, u64)>) {
        self.symbols.evict_cold();
        self.tell_unwinder(UnwinderCommand::Evict(pages));
    }

    /// Waits until the runtimes that have been seen so far can be walked, or for at most `timeout`.
    pub fn wait_for_runtimes(&self, timeout: Duration) {
        if self.has_seen_runtime {
            let (sender, receiver) = mpsc::channel();
            self.tell_unwinder(UnwinderCommand::Signal(sender));
            // After a timeout, the first samples lack the runtimes' frames, and the summary shows that.
            let _ = receiver.recv_timeout(timeout);
        }
    }

    /// Has a runtime's BPF program loaded before any process has that runtime.
    pub fn expect_runtime(&mut self, runtime: bpfprof_runtimes::RuntimeId) {
        if let Some(walker) = runtime.walker() {
            self.has_seen_runtime = true;
            self.tell_unwinder(UnwinderCommand::LoadProgram { walker });
        }
    }

    fn tell_unwinder(&self, command: UnwinderCommand) {
        if let Some(unwinder) = &self.unwinder {
            unwinder.submit(command);
        }
    }

    /// Waits for the remaining walks, which the next [`Host::take_unwound`] returns.
    pub fn stop_unwinder(&mut self) -> StoppingWorker {
        let worker;
        (self.last_unwound, worker) =
            self.unwinder.take().map(UnwinderThread::finish).unwrap_or_default();
        worker
    }
}

impl Host for LinuxHost {
    type File = Arc<HeldFile>;

    fn now(&self) -> u64 {
        clock::now()
    }

    fn open_mapping(
        &mut self,
        tid: u32,
        mapping: &Mapping,
        mapped_at: Option<u64>,
    ) -> Option<Self::File> {
        self.files.open(tid, mapping, mapped_at)
    }

    fn kernel_symbol(&mut self, address: u64) -> Option<String> {
        self.kernel_symbols.look_up(address)
    }

    fn kernel_modules(&mut self) -> Vec<KernelModule> {
        self.kernel_symbols.loaded_modules()
    }

    fn submit_unwind(&mut self, request: UnwindRequest) {
        match &self.unwinder {
            Some(unwinder) => unwinder.submit(UnwinderCommand::Unwind(request)),
            None => self.last_unwound.push(request),
        }
    }

    fn take_unwound(&mut self) -> Vec<UnwindRequest> {
        self.unwinder
            .as_ref()
            .map_or_else(|| std::mem::take(&mut self.last_unwound), UnwinderThread::ready)
    }

    fn is_still_blocked(&self, wait: &SampledWait) -> bool {
        self.tracked_threads.as_ref().is_some_and(|threads| threads.is_still_in(wait))
    }

    fn outdate_mappings(&mut self, pid: u32) {
        self.tell_unwinder(UnwinderCommand::Outdate { pid });
    }

    fn forget_process(&mut self, pid: u32) {
        self.tell_unwinder(UnwinderCommand::Forget { pid });
    }

    fn prepare_runtime(&mut self, pid: u32, space: &Arc<AddressSpace>) {
        if self.walks_runtimes && !(self.skips_dormant && crate::procfs::is_dormant(pid)) {
            self.has_seen_runtime = true;
            self.tell_unwinder(UnwinderCommand::PrepareRuntime { pid, space: space.clone() });
        }
    }

    fn read_service_name(&mut self, pid: u32) -> Option<ServiceName> {
        self.service_names.as_ref()?.read(pid)
    }

    fn submit_symbols(&mut self, file: Self::File, file_offsets: Vec<u64>) {
        self.symbols.submit(file, file_offsets);
    }

    fn take_symbols(&mut self) -> Vec<SymbolResponse> {
        self.symbols.take()
    }
}

impl JitSymbols<Arc<HeldFile>> for LinuxHost {
    fn change_arrived(&mut self, time: u64, change: &ProcessChange<Arc<HeldFile>>) {
        self.jit.change_arrived(time, change, &mut self.files);
    }

    fn change_applied(&mut self, time: u64, change: &ProcessChange<Arc<HeldFile>>) {
        self.jit.change_applied(time, change);
    }

    fn jit_process(&self, pid: u32) -> Option<JitProcessId> {
        self.jit.process_of(pid)
    }

    fn want_jit_symbols(
        &mut self,
        process: JitProcessId,
        sample: &RawSample,
        space: &AddressSpace,
    ) {
        self.jit.want_symbols(process, sample, space, &mut self.files);
    }

    fn has_jit_symbols(&self, process: JitProcessId, time: u64) -> bool {
        self.jit.has_symbols(process, time)
    }

    fn has_jit_symbol_at(&self, process: JitProcessId, address: u64, time: u64) -> bool {
        self.jit.has_symbol_at(process, address, time)
    }

    fn jit_location(
        &mut self,
        process: JitProcessId,
        address: u64,
        time: u64,
        new_location: impl FnOnce() -> Id<Location>,
    ) -> Option<Id<Location>> {
        self.jit.location(process, address, time, new_location)
    }

    fn take_jit_modules(&mut self, all: bool) -> Vec<JitModule> {
        self.jit.take_modules(all)
    }
}
