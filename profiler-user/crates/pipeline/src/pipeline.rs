//! Moves each event through the stages, and cuts the stream of samples into intervals.

use std::sync::Arc;

use bpfprof_profile::Profile;
use bpfprof_runtimes::inspect::is_libc;
use profiler_ebpf::abi::{WaitRecord, sample_flag};
use rustc_hash::FxHashSet;

use crate::address_space::{ProcessChange, Processes, Region};
use crate::kernel::{KernelModule, KernelStacks};
use crate::reorder::ReorderBuffer;
use crate::symbolize::{CodeTables, SymbolizeStage};
use crate::unwind::{PartialSample, UnwindStage};
use crate::waits::WaitLedger;
use crate::{
    Event, EventSource, FileId, Host, MappedFile, Mapping, ProcessScan, RawSample, SampleSink,
    ThreadListing,
};

#[derive(Clone, Copy)]
pub struct PipelineOptions {
    /// Whether samples of the idle loop are kept. Interrupts that land in it always are.
    pub keep_idle: bool,
    /// The address of the kernel's text, or `None` if the kernel hides its addresses.
    pub kernel_text_start: Option<u64>,
    /// The most frames that `bpf_get_stack` returns.
    pub kernel_walker_depth: usize,
}

/// What the pipeline has noticed and cannot act on by itself. The caller takes these away.
#[derive(Default)]
pub struct Findings {
    /// The processes that have mapped so much that most of it has probably been unmapped again, or that may have
    /// moved their code.
    pub to_rescan: FxHashSet<u32>,
    /// The processes that ran code outside their known mappings, or whose executable memory changed
    /// without an event. `mremap` leaves no record, for example.
    pub out_of_date: FxHashSet<u32>,
    /// The processes that are new, or may have mapped a file.
    pub remapped: FxHashSet<u32>,
    /// Whether user code was sampled in a process whose mappings are not known at all.
    pub saw_unknown_process: bool,
    /// Whether user code was sampled in a process outside the profiler's pid namespace.
    pub saw_other_pid_namespace: bool,
}

/// An event that has been ingested, and waits for its turn.
enum Queued<F> {
    Sample(Box<RawSample>),
    Threads(ThreadListing),
    ThreadExit(Box<WaitRecord>),
    Process(ProcessChange<F>),
    KernelCode { start: u64, length: u64, name: Option<String> },
    KernelModules(Vec<KernelModule>),
}

/// An interval that has all its samples, and may still lack the symbols of their files.
pub struct EndedInterval<S> {
    sink: S,
    code: CodeTables,
    /// How many requests for symbols had been made when the interval ended.
    symbol_requests: usize,
}

/// Where the pipeline uses files, for a host that decides which of them to close.
pub struct FileUse<'a, F> {
    pub processes: &'a Processes<F>,
    code: &'a CodeTables,
}

impl<F> FileUse<'_, F> {
    /// Whether the present interval has a location in the file.
    pub fn has_location_in(&self, file: FileId) -> bool {
        self.code.has_file(file)
    }
}

pub struct Pipeline<H: Host, S> {
    pub host: H,
    pub sink: S,
    pub findings: Findings,
    keep_idle: bool,
    reorder: ReorderBuffer<Queued<H::File>>,
    /// Every event up to this time has been processed.
    watermark: u64,
    /// The kernel modules as of the newest event, which is ahead of the watermark.
    newest_modules: Vec<KernelModule>,
    processes: Processes<H::File>,
    waits: WaitLedger,
    kernel: KernelStacks,
    unwind: UnwindStage<H::File>,
    symbolize: SymbolizeStage<H::File>,
}

impl<H: Host, S: SampleSink> Pipeline<H, S> {
    pub fn new(mut host: H, sink: S, options: PipelineOptions) -> Self {
        let PipelineOptions { keep_idle, kernel_text_start, kernel_walker_depth } = options;
        let modules = host.kernel_modules();
        Self {
            host,
            sink,
            findings: Findings::default(),
            keep_idle,
            reorder: ReorderBuffer::default(),
            watermark: 0,
            kernel: KernelStacks::new(kernel_text_start, modules.clone(), kernel_walker_depth),
            newest_modules: modules,
            processes: Processes::default(),
            waits: WaitLedger::new(),
            unwind: UnwindStage::new(),
            symbolize: SymbolizeStage::new(kernel_walker_depth),
        }
    }

    /// Takes in the source's new events, and then does what [`Self::advance`] does. The source must have every event up to
    /// `watermark`. Later ones wait, but their files are opened at once, while their processes are most likely still alive.
    pub fn ingest(&mut self, source: &mut impl EventSource, watermark: u64) {
        let (mut events, mut may_be_in_module) = (source.poll(), false);
        events.sort_by_cached_key(|(time, _)| *time);
        for (time, event) in events {
            may_be_in_module |= !self.is_in_core_kernel(&event);
            self.ingest_event(time, event);
        }
        // `None` stands for all processes.
        let changing =
            FxHashSet::from_iter(self.reorder.until(watermark).filter_map(|queued| match queued {
                Queued::Process(change) => Some(change.pid()),
                _ => None,
            }));
        let are_all_changing = changing.contains(&None);
        source.stream_samples(|time, event| {
            let is_in_core_kernel = self.is_in_core_kernel(&event);
            may_be_in_module |= !is_in_core_kernel;
            match event {
                // No waiting event bears on such a sample, so it need not wait for its turn.
                Event::Sample(sample)
                    if time <= watermark
                        && is_in_core_kernel
                        && sample.is_self_contained()
                        && !are_all_changing
                        && !changing.contains(&Some(sample.header.pid)) =>
                {
                    self.begin_sample(sample)
                }
                event => self.ingest_event(time, event),
            }
        });
        if may_be_in_module && !self.kernel.symbols.are_hidden() {
            self.refresh_kernel_modules();
        }
        self.advance(watermark);
    }

    /// Whether all of an event's kernel addresses are in the kernel's own text, whose symbols never change.
    fn is_in_core_kernel(&self, event: &Event) -> bool {
        let is_in_core = |sample: &RawSample| {
            let exact = Some(&sample.header.exact_address).filter(|exact| (**exact as i64) < 0);
            let mut addresses = sample.kernel_addresses().iter().chain(exact);
            addresses.all(|address| self.kernel.symbols.is_core(*address))
        };
        match event {
            Event::Sample(sample) => is_in_core(sample),
            Event::Threads(listing) => listing.threads.iter().all(is_in_core),
            _ => true,
        }
    }

    /// Takes in one event, which waits for [`Self::advance`].
    pub fn ingest_event(&mut self, time: u64, event: Event) {
        let change = match event {
            Event::Sample(sample) => return self.reorder.push(time, Queued::Sample(sample)),
            Event::Threads(listing) => return self.reorder.push(time, Queued::Threads(listing)),
            Event::ThreadExit(thread) => {
                return self.reorder.push(time, Queued::ThreadExit(thread.into()));
            }
            Event::KernelCode { start, length, name } => {
                return self.reorder.push(time, Queued::KernelCode { start, length, name });
            }
            Event::Mmap { pid, tid, mapping } => {
                let path = mapping.file.path.to_string_lossy();
                let file_name = Arc::from(path.rsplit('/').next().unwrap_or_default());
                ProcessChange::Mmap { pid, region: self.open(tid, &mapping, Some(time)), file_name }
            }
            Event::Scan(scan) => {
                let regions = self.open_all(&scan);
                ProcessChange::Scan { pid: scan.pid, executable: scan.executable, regions }
            }
            Event::Rescan { began, scan } => {
                let (pid, regions) = (scan.pid, self.open_all(&scan));
                self.reorder.push(began, Queued::Process(ProcessChange::RescanBegan { pid }));
                ProcessChange::RescanEnded { pid, executable: scan.executable, regions }
            }
            Event::Exec { pid } => ProcessChange::Exec { pid },
            Event::Fork { pid, parent } => ProcessChange::Fork { pid, parent },
            Event::Exit { pid } => ProcessChange::Exit { pid },
            Event::RecordsLost => ProcessChange::RecordsLost,
            Event::RecordsResumed => ProcessChange::RecordsResumed,
        };
        self.host.change_arrived(time, &change);
        self.reorder.push(time, Queued::Process(change));
    }

    fn open(&mut self, tid: u32, mapping: &Mapping, mapped_at: Option<u64>) -> Region<H::File> {
        let &Mapping { start, end, file_offset, .. } = mapping;
        let file = self.host.open_mapping(tid, mapping, mapped_at);
        Region { start, end, file_offset, file, sequence: 0 }
    }

    fn open_all(&mut self, scan: &ProcessScan) -> Vec<Region<H::File>> {
        scan.mappings.iter().map(|mapping| self.open(scan.tid, mapping, None)).collect()
    }

    /// No event reports that a module was loaded, so the list is read again before a sample that may
    /// be in one is symbolized.
    fn refresh_kernel_modules(&mut self) {
        let (now, modules) = (self.host.now(), self.host.kernel_modules());
        if modules == self.newest_modules {
            return;
        }
        // A new module may have been there for some time, so older symbols at its addresses go now.
        for module in modules.iter().filter(|module| !self.newest_modules.contains(module)) {
            let (start, end) = (module.addresses.start, module.addresses.end);
            self.kernel.replace_code(now, start, end - start, None, &mut self.symbolize.code);
        }
        self.reorder.push(now, Queued::KernelModules(modules.clone()));
        self.newest_modules = modules;
    }

    /// Processes the events up to `watermark` in the order of their times, and passes on the samples
    /// that the host has finished unwinding. No earlier event may be ingested after this.
    pub fn advance(&mut self, watermark: u64) {
        self.watermark = watermark;
        for (time, queued) in self.reorder.take_until(watermark) {
            match queued {
                Queued::Sample(sample) => self.begin_sample(sample),
                Queued::Threads(listing) => {
                    let open = self
                        .waits
                        .list(time, listing, |tid, time| self.sink.add_time_on_cpu(tid, time));
                    open.into_iter().for_each(|sample| self.begin_sample(sample.into()));
                }
                Queued::ThreadExit(thread) => {
                    let on_cpu = self.waits.time_on_cpu(&thread, thread.switched_in);
                    on_cpu.into_iter().for_each(|time| self.sink.add_time_on_cpu(thread.tid, time));
                }
                Queued::Process(change) => self.apply(time, change),
                Queued::KernelCode { start, length, name } => {
                    self.kernel.replace_code(time, start, length, name, &mut self.symbolize.code)
                }
                Queued::KernelModules(modules) => self.kernel.set_modules(modules),
            }
        }
        for sample in self.unwind.take_finished(&mut self.symbolize.functions, &mut self.host) {
            self.symbolize_when_ready(sample);
        }
    }

    fn apply(&mut self, time: u64, change: ProcessChange<H::File>) {
        self.host.change_applied(time, &change);
        let pid = change.pid();
        let may_bring_runtime = match &change {
            // A runtime's thread-locals cannot be found until its libc is mapped.
            ProcessChange::Mmap { region, .. } => region
                .file
                .as_ref()
                .is_some_and(|file| file.runtime().is_some() || is_libc(file.path())),
            ProcessChange::Scan { .. }
            | ProcessChange::RescanEnded { .. }
            | ProcessChange::Fork { .. } => true,
            _ => false,
        };
        match change {
            ProcessChange::RescanBegan { .. } => {}
            ProcessChange::Mmap { pid, .. } | ProcessChange::RescanEnded { pid, .. } => {
                self.unwind.outdate(pid, &mut self.host)
            }
            _ => self.unwind.forget(pid, &mut self.host),
        }
        // The memory may be a copy of the file's code, which only a rescan can tell.
        let covers_file = match &change {
            ProcessChange::Mmap { pid, region, .. } => {
                self.processes.space(*pid).is_some_and(|space| space.would_lose_file_to(region))
            }
            _ => false,
        };
        let is_anonymous =
            matches!(&change, ProcessChange::Mmap { region: Region { file: None, .. }, .. });
        self.processes.apply(change);
        self.findings
            .remapped
            .extend(pid.filter(|pid| !is_anonymous && self.processes.space(*pid).is_some()));
        if may_bring_runtime
            && let Some(pid) = pid
            && let Some(space) = self.processes.space(pid)
        {
            self.unwind.prepare_runtime(pid, space, &mut self.host);
        }
        let is_overgrown =
            |pid: &u32| self.processes.space(*pid).is_some_and(|space| space.needs_rescan());
        self.findings.to_rescan.extend(pid.filter(|pid| covers_file || is_overgrown(pid)));
    }

    /// Attaches to a sample all that depends on its moment, and sends it to the next stage.
    fn begin_sample(&mut self, mut raw: Box<RawSample>) {
        if raw.wait.as_mut().is_some_and(|wait| !wait.is_open() && !self.waits.claim_ended(wait)) {
            return;
        }
        let mut kernel = self.kernel.resolve(&raw, &mut self.symbolize.code, &mut self.host);
        let (pid, is_idle) = (raw.header.pid, raw.header.flags & sample_flag::IDLE != 0);
        if is_idle && !self.keep_idle && kernel.stack.interrupt.is_none() && raw.wait.is_none() {
            return;
        }
        if (raw.header.exact_address as i64) < 0 {
            let code = &mut self.symbolize.code;
            let frame = self.kernel.frame(raw.header.exact_address, code, &mut self.host);
            kernel.stack.exact = Some(frame.location);
        }
        let space = self.processes.space(pid).cloned();
        let service_name = self.processes.service_name(pid, || self.host.read_service_name(pid));
        let jit_process = self.host.jit_process(pid);
        let mut sample = PartialSample { raw, kernel, space, jit_process, service_name };
        sample.drop_stale_runtimes();
        let unread = sample
            .raw
            .runtime_stack
            .as_mut()
            .and_then(|stack| self.symbolize.functions.learn(stack));
        if sample.raw.stack_snapshot.is_none() && unread.is_none() {
            self.symbolize_when_ready(sample);
        } else if self.unwind.submit(
            sample,
            unread.unwrap_or_default(),
            &mut self.processes,
            &mut self.host,
        ) {
            self.findings.out_of_date.insert(pid);
        }
    }

    fn symbolize_when_ready(&mut self, mut sample: PartialSample<H::File>) {
        if let Some(wait) = sample.raw.wait.as_ref().filter(|wait| wait.is_open())
            && !(self.host.is_still_blocked(wait) && self.waits.claim_open(&mut sample.raw))
        {
            return;
        }
        let (pid, space) = (sample.raw.header.pid, sample.space.as_deref());
        if let Some(&innermost) = sample.raw.user_addresses().first() {
            if pid != 0 && space.is_none_or(|space| space.region_at(innermost).is_none()) {
                self.findings.out_of_date.insert(pid);
            }
            self.findings.saw_unknown_process |= pid != 0 && space.is_none();
            self.findings.saw_other_pid_namespace |= pid == 0;
        }
        self.symbolize.add(sample, &mut self.host, &mut self.sink);
    }

    /// Passes on the samples whose JIT symbols have been read, and all those from before `overdue`.
    pub fn release_jit_samples(&mut self, overdue: u64) {
        self.symbolize.release_jit_samples(overdue, &mut self.host, &mut self.sink);
    }

    /// Whether the host is still unwinding any sample.
    pub fn is_unwinding(&self) -> bool {
        self.unwind.oldest().is_some()
    }

    /// Whether any sample is waiting for JIT symbols.
    pub fn is_waiting_for_jit(&self) -> bool {
        self.symbolize.oldest().is_some()
    }

    /// Returns the time before which every sample has been unwound.
    pub fn unwound_until(&self) -> u64 {
        self.unwind.oldest().unwrap_or(self.watermark).min(self.watermark)
    }

    /// Returns the time before which every sample has reached the sink.
    pub fn complete_until(&self) -> u64 {
        self.unwound_until().min(self.symbolize.oldest().unwrap_or(u64::MAX))
    }

    /// Has the host symbolize the new offsets in files, and takes in the symbols that are ready.
    pub fn exchange_symbols(&mut self) {
        self.symbolize.cache.submit(&mut self.host);
        self.take_symbols();
    }

    /// Like [`Self::exchange_symbols`], but the offsets of a file that has had many requests may wait for more to gather.
    pub fn exchange_due_symbols(&mut self) {
        self.symbolize.cache.submit_due(&mut self.host);
        self.take_symbols();
    }

    fn take_symbols(&mut self) {
        self.receive_symbols();
        self.symbolize.code.copy_ready_lines(&self.symbolize.cache);
    }

    /// Takes in the symbols that are ready, and asks for no more.
    pub fn receive_symbols(&mut self) {
        self.symbolize.cache.receive(&mut self.host);
    }

    /// Whether so many offsets wait to be submitted that [`Self::exchange_symbols`] is worth calling.
    pub fn has_many_unsubmitted_offsets(&self) -> bool {
        self.symbolize.cache.has_many_unsubmitted()
    }

    /// Returns the files that have offsets which have not been submitted.
    pub fn unsubmitted_files(&self) -> impl Iterator<Item = FileId> {
        self.symbolize.cache.unsubmitted_files()
    }

    /// Gives their functions to the JIT locations of the processes that have exited.
    pub fn symbolize_exited_jit_processes(&mut self) {
        self.symbolize.code.add_jit_modules(self.host.take_jit_modules(false));
    }

    /// Lends out the host together with what the pipeline knows about the use of files.
    pub fn with_host<T>(&mut self, work: impl FnOnce(&mut H, FileUse<H::File>) -> T) -> T {
        work(&mut self.host, FileUse { processes: &self.processes, code: &self.symbolize.code })
    }

    /// Notes that the host has closed these files, so that they get no more offsets. Returns those
    /// of them that have had any.
    pub fn files_closed(&mut self, files: &[FileId]) -> Vec<FileId> {
        self.symbolize.cache.mark_closed(files)
    }

    /// Drops the symbols of closed files, and the functions of processes without recent samples. No ended interval may be
    /// waiting for its symbols.
    pub fn evict_unused_symbols(&mut self) {
        self.symbolize.functions.evict_unused();
        self.symbolize.cache.evict_closed(|file| self.symbolize.code.has_file(file));
    }

    /// Drops the symbols of the offsets that no interval has met since the last call, and returns the pages of files that
    /// so lose their last. This may be called once in an interval, when no ended interval is waiting for its symbols.
    pub fn evict_cold_offsets(&mut self) -> Vec<(FileId, u64)> {
        self.symbolize.code.forget_cached_ids();
        self.symbolize.cache.evict_cold()
    }

    /// Ends the present interval, and starts the next with `next_sink`. No sample may be with the
    /// host's unwinder.
    pub fn end_interval(&mut self, next_sink: S) -> EndedInterval<S> {
        self.release_jit_samples(u64::MAX);
        self.symbolize.cache.submit(&mut self.host);
        self.symbolize.code.add_jit_modules(self.host.take_jit_modules(true));
        self.kernel.start_interval();
        EndedInterval {
            sink: std::mem::replace(&mut self.sink, next_sink),
            code: self.symbolize.start_interval(),
            symbol_requests: self.symbolize.cache.submitted,
        }
    }

    /// Drops the pipeline without freeing the symbol cache. Freeing it piece by piece would only delay
    /// a process that is about to exit.
    pub fn leak_symbol_cache(self) {
        std::mem::forget(self.symbolize.cache);
    }

    /// Whether all the symbols that an interval needs have been received.
    pub fn has_symbols_of(&self, interval: &EndedInterval<S>) -> bool {
        interval.symbol_requests <= self.symbolize.cache.received
    }

    /// Gives `profile` the interval's modules, functions and locations, and returns the sink that
    /// holds its samples.
    pub fn finish_interval(&self, interval: EndedInterval<S>, profile: &mut Profile) -> S {
        interval.code.finish(&self.symbolize.cache, profile);
        interval.sink
    }
}
