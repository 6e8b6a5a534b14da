//! Decides when to read a process's files, attach to it or fetch its machine code, and has that done
//! in the background.

use std::time::Duration;

use bpfprof_pipeline::JitProcessId;
use bpfprof_profile::{Attached, Listing, Overhead, Unnamed};
use bpfprof_runtimes::attach::{AttachMode, AttachOutcome};
use bpfprof_runtimes::jit::reader::JitWriter;
use rustc_hash::FxHashMap;

use super::attach;
use super::files::opener;
use super::process::{JITDUMP, JitProcess, SymbolId};
use super::process_root::ProcessRoot;
use super::worker::{JitRequest, JitResponse, SUBCOMMAND};
use crate::os::clock::now;
use crate::os::limits;
use crate::procfs;
use crate::worker::{BackgroundJobs, Opener};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_READ_INTERVAL_NANOSECONDS: u64 = 50_000_000;
/// The time between two attaches to one process starts at this, and doubles with each attach.
const FIRST_ATTACH_INTERVAL_NANOSECONDS: u64 = 500_000_000;
const MAX_DOUBLINGS: u32 = 5;
/// `--keep-code` keeps no function that is larger than the first limit, and no more in all than the
/// second.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_KEPT_BYTES: u64 = 32 << 20;
/// The symbols of all processes together may take this much, or an eighth of all memory if that is less.
const MAX_SYMBOL_BYTES: usize = 512 << 20;

/// What a request to the reading worker was for.
enum ReadKind {
    Symbols { began: u64 },
    Code(Vec<(SymbolId, Listing)>),
}

pub struct RequestQueue {
    reads: BackgroundJobs<(JitProcessId, ReadKind), Result<JitResponse, Unnamed>>,
    /// Attaches have their own thread, so that a slow runtime does not hold up the reads.
    /// Each also gives [`super::process::AttachState::keeps_frame_pointers`].
    attaches: BackgroundJobs<JitProcessId, (AttachOutcome, Option<bool>)>,
    /// The processes that have been attached to.
    pub attached: Vec<Attached>,
    kept_bytes: u64,
    max_doublings: u32,
}

fn writer(root: &ProcessRoot, process: &JitProcess) -> JitWriter {
    let has_exited = process.exited.is_some() || procfs::has_exited(process.pid);
    JitWriter { started: root.identity.started(), has_exited }
}

impl RequestQueue {
    pub fn new(keep_code: bool) -> Self {
        Self {
            reads: BackgroundJobs::new(SUBCOMMAND, REQUEST_TIMEOUT),
            attaches: BackgroundJobs::new(SUBCOMMAND, REQUEST_TIMEOUT),
            attached: Vec::new(),
            kept_bytes: 0,
            // Machine code can be read only after it has been listed, and while its process runs.
            max_doublings: if keep_code { 0 } else { MAX_DOUBLINGS },
        }
    }

    pub fn is_idle(&self) -> bool {
        self.reads.is_idle() && self.attaches.is_idle()
    }

    fn submit_read(
        &mut self,
        id: JitProcessId,
        read_kind: ReadKind,
        request: JitRequest,
        opener: Opener,
    ) {
        self.reads.submit((id, read_kind), move |worker| {
            Some(worker.call(&request, &[], Some(&opener)).map_err(Unnamed::from))
        });
    }

    /// Reads the process's files, unless they have been read since `until` or only a moment ago.
    pub fn read(
        &mut self,
        id: JitProcessId,
        process: &mut JitProcess,
        until: u64,
        is_urgent: bool,
    ) {
        let began = now();
        let is_due = is_urgent || began > process.read_until + MIN_READ_INTERVAL_NANOSECONDS;
        let is_needed = process.read_until < until && is_due || process.attach.has_new_perf_map;
        let is_backing_off = process
            .failure
            .as_ref()
            .is_some_and(|failure| began < failure.retry_at + MIN_READ_INTERVAL_NANOSECONDS);
        if process.is_being_read || !is_needed || is_backing_off {
            return;
        }
        let Some(root) = process.root.clone() else { return process.read_until = began };
        let request = JitRequest::Symbols {
            writer: writer(&root, process),
            positions: process.next_positions(),
        };
        self.submit_read(
            id,
            ReadKind::Symbols { began },
            request,
            opener(root, process.jitdump.clone(), false),
        );
        process.is_being_read = true;
    }

    /// Attaches to a process, if its runtime needs that and it has been sampled since the last time.
    pub fn attach(&mut self, id: JitProcessId, process: &mut JitProcess, is_urgent: bool) {
        let (Some(root), Some((runtime, region)), None) =
            (&process.root, &process.runtime, process.exited)
        else {
            return;
        };
        let (Some(attacher), state) = (runtime.attacher(), &mut process.attach) else { return };
        let interval = FIRST_ATTACH_INTERVAL_NANOSECONDS << state.count.min(self.max_doublings);
        let is_due = is_urgent || now() > state.last_time + interval;
        let is_useful = match (attacher.mode(), &state.outcome) {
            (AttachMode::Listing, None | Some(AttachOutcome::Done | AttachOutcome::NotReady)) => {
                root.tmp.is_some()
            }
            (AttachMode::Streaming { max_tries }, None | Some(AttachOutcome::NotReady)) => {
                state.count < max_tries
            }
            _ => false,
        };
        if state.is_in_progress || !is_due || !is_useful || process.last_sample <= state.last_time {
            return;
        }
        (state.previous_time, state.last_time) = (state.last_time, now());
        (state.count, state.is_in_progress) = (state.count + 1, true);
        let request = JitRequest::Flags {
            runtime: *runtime,
            file_offset: region.file_offset,
            address: region.start,
        };
        let (opener, root) = (opener(root.clone(), region.file.clone(), true), root.clone());
        let (option, known) = (runtime.frame_pointer_option(), state.keeps_frame_pointers);
        self.attaches.submit(id, move |worker| {
            let mut read_flags = || match worker.call(&request, &[], Some(&opener)) {
                Ok(JitResponse::Flags(flags)) => flags,
                _ => None,
            };
            let keeps = known.or_else(|| option.and_then(|name| read_flags()?.remove(name)));
            Some((attach::attach(attacher, &root, read_flags), keeps))
        });
    }

    /// Turns off the stream of symbols that an attach turned on.
    pub fn detach(&mut self, id: JitProcessId, process: &JitProcess) {
        if let (Some(root), Some(attacher)) =
            (process.root.clone(), process.runtime().and_then(|runtime| runtime.attacher()))
            && attacher.mode() != AttachMode::Listing
            && process.attach.outcome == Some(AttachOutcome::Done)
        {
            self.attaches.submit(id, move |_| Some((attach::detach(attacher, &root), None)));
        }
    }

    /// Fetches the machine code of those `sampled` symbols that are the process's own and have none yet.
    pub fn fetch_code(&mut self, id: JitProcessId, process: &mut JitProcess, sampled: &[SymbolId]) {
        let Some(root) = &process.root else { return };
        for from_jitdump in [true, false] {
            let (mut listings, mut extents) = (Vec::new(), Vec::new());
            for &symbol_id in sampled.iter().filter(|symbol| symbol.process == id) {
                let table = &process.tables[symbol_id.table];
                let symbol = table.get(symbol_id.index);
                let is_in_jitdump = symbol_id.table == JITDUMP && symbol.source != 0;
                // Memory holds the symbol's code only if no later symbol has taken its address.
                let is_available =
                    is_in_jitdump || table.find(symbol.start, u64::MAX) == Some(symbol_id.index);
                let fits = symbol.size <= MAX_FUNCTION_BYTES
                    && self.kept_bytes + symbol.size <= MAX_KEPT_BYTES;
                if is_in_jitdump == from_jitdump
                    && is_available
                    && fits
                    && !process.code.contains_key(&symbol_id)
                {
                    process.code.insert(symbol_id, None);
                    self.kept_bytes += symbol.size;
                    extents.push((
                        if from_jitdump { symbol.source } else { symbol.start },
                        symbol.size,
                    ));
                    let listing = Listing {
                        address: symbol.start,
                        full_name: symbol.name.clone(),
                        code: Vec::new(),
                        inlined: Default::default(),
                    };
                    listings.push((symbol_id, listing));
                }
            }
            if !listings.is_empty() {
                let request =
                    JitRequest::Code { writer: writer(root, process), from_jitdump, extents };
                let opener = opener(root.clone(), process.jitdump.clone(), !from_jitdump);
                self.submit_read(id, ReadKind::Code(listings), request, opener);
            }
        }
    }

    /// Gives each response that has arrived to its process.
    pub fn receive(&mut self, processes: &mut FxHashMap<JitProcessId, JitProcess>) {
        for (id, outcome) in self.attaches.ready() {
            if let Some(process) = processes.get_mut(&id) {
                let (outcome, keeps) = outcome.unwrap_or((AttachOutcome::NotReady, None));
                process.attach.keeps_frame_pointers = keeps;
                self.add_attach_outcome(process, outcome);
            }
        }
        let responses = self.reads.ready();
        if responses.is_empty() {
            return;
        }
        let used: usize =
            processes.values().flat_map(|process| &process.tables).map(|table| table.bytes).sum();
        let has_room = used < MAX_SYMBOL_BYTES.min(limits::available_memory_bytes() as usize / 8);
        for ((id, read_kind), response) in responses {
            let Some(process) = processes.get_mut(&id) else { continue };
            match (read_kind, response.unwrap_or(Err(Unnamed::ProcessLimit))) {
                (ReadKind::Symbols { began }, response) => {
                    let batches = response.and_then(|response| match response {
                        JitResponse::Symbols(batches) => Ok(batches),
                        _ => Err(Unnamed::FileUnreadable),
                    });
                    process.is_being_read = false;
                    process.add_read(batches, [began, now()], has_room);
                }
                (ReadKind::Code(listings), Ok(JitResponse::Code(extents))) => {
                    for ((symbol, listing), code) in listings.into_iter().zip(extents) {
                        process.code.insert(symbol, code.map(|code| Listing { code, ..listing }));
                    }
                }
                (ReadKind::Code(_), _) => {}
            }
        }
    }

    fn add_attach_outcome(&mut self, process: &mut JitProcess, outcome: AttachOutcome) {
        log::debug!("attached to pid {} for its JIT symbols: {outcome:?}", process.pid);
        let runtime = process.runtime().map_or("", |runtime| runtime.name()).to_owned();
        let (attached, is_done) =
            (Attached { pid: process.pid, runtime }, outcome == AttachOutcome::Done);
        if is_done && !self.attached.contains(&attached) {
            self.attached.push(attached);
        }
        let state = &mut process.attach;
        (state.is_in_progress, state.has_new_perf_map, state.outcome) =
            (false, is_done, Some(outcome));
    }

    /// Stops the workers, and returns their overhead.
    pub fn finish(self) -> Overhead {
        self.reads.finish() + self.attaches.finish()
    }
}
