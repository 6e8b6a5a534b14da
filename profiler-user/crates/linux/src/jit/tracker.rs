//! Tracks the processes that have JIT code, and finds the symbol of an address at a time.

use std::sync::Arc;

use bpfprof_pipeline::address_space::ProcessChange;
use bpfprof_pipeline::{JitModule, JitProcessId, RawSample};
use bpfprof_profile::{Attached, Id, Location, Overhead};
use bpfprof_runtimes::jit::{JitSymbol, names};
use rustc_hash::{FxHashMap, FxHashSet};

use super::process::{JitProcess, SampledAddress, SampledLocation, SymbolId};
use super::process_root::ProcessRoot;
use super::requests::RequestQueue;
use crate::files::{AddressSpace, HeldFile, OpenFiles, Region};
use crate::os::clock::now;
use crate::os::signals;

/// A process is kept for this long after its exit, because its last samples may still be unwinding.
const LINGER_NANOSECONDS: u64 = 2_000_000_000;
/// A process counts as new for this long after it has mapped its first memory for JIT code.
const NEW_NANOSECONDS: u64 = 5_000_000_000;
/// A process that has exited is given up after this many failed reads.
const MAX_FAILED_READS: u32 = 3;

#[derive(Clone, Copy)]
pub struct JitOptions {
    /// Whether sampled processes may be attached to.
    pub may_attach: bool,
    /// Whether the machine code of sampled JIT functions is stored in the profile.
    pub keep_code: bool,
}

pub struct JitTracker {
    options: JitOptions,
    /// Whether the BPF program takes the steps of runtimes, as it does under `--unwind auto`.
    walks_runtimes: bool,
    processes: FxHashMap<JitProcessId, JitProcess>,
    /// The process that each pid stands for, as of the last change that was applied.
    by_pid: FxHashMap<u32, JitProcessId>,
    last_id: JitProcessId,
    /// The pids that have mapped memory for JIT code, as of the last change that arrived.
    pids_with_jit_memory: FxHashSet<u32>,
    /// When the latest of them did.
    last_arrival: u64,
    /// The roots that were opened when a change arrived, by the time and the pid of that change.
    arrived_roots: FxHashMap<(u64, u32), Arc<ProcessRoot>>,
    requests: RequestQueue,
}

impl JitTracker {
    pub fn new(options: JitOptions, walks_runtimes: bool) -> Self {
        let (processes, by_pid, last_id, pids_with_jit_memory, arrived_roots) = Default::default();
        let requests = RequestQueue::new(options.keep_code);
        Self {
            options,
            walks_runtimes,
            processes,
            by_pid,
            last_id,
            pids_with_jit_memory,
            last_arrival: 0,
            arrived_roots,
            requests,
        }
    }

    /// Whether a living process writes the symbols of its JIT code, or is so new that it may be about to.
    pub fn expects_symbols(&self) -> bool {
        let writes = |process: &JitProcess| {
            process.exited.is_none() && process.tables.iter().any(|table| !table.is_empty())
        };
        !self.pids_with_jit_memory.is_empty()
            && (now() < self.last_arrival + NEW_NANOSECONDS || self.processes.values().any(writes))
    }

    /// Opens the root of a process that maps its first memory for JIT code.
    pub fn change_arrived(
        &mut self,
        time: u64,
        change: &ProcessChange<Arc<HeldFile>>,
        files: &mut OpenFiles,
    ) {
        let pid = match change {
            ProcessChange::Mmap { pid, region, .. }
                if region.may_hold_jit_code() && !self.pids_with_jit_memory.contains(pid) =>
            {
                *pid
            }
            ProcessChange::Scan { pid, regions, .. }
                if regions.iter().any(Region::may_hold_jit_code) =>
            {
                *pid
            }
            ProcessChange::Exec { pid }
            | ProcessChange::Fork { pid, .. }
            | ProcessChange::Exit { pid } => {
                self.pids_with_jit_memory.remove(pid);
                return;
            }
            _ => return,
        };
        self.pids_with_jit_memory.insert(pid);
        self.last_arrival = time;
        self.arrived_roots.extend(ProcessRoot::open(pid, files).map(|root| ((time, pid), root)));
    }

    pub fn change_applied(&mut self, time: u64, change: &ProcessChange<Arc<HeldFile>>) {
        match *change {
            ProcessChange::Exec { pid } | ProcessChange::Exit { pid } => {
                self.replace(time, pid, None)
            }
            ProcessChange::Fork { pid, parent } => {
                let child =
                    |parent| JitProcess { parent: Some((parent, time)), ..JitProcess::default() };
                self.replace(time, pid, self.process_of(parent).map(child));
            }
            ProcessChange::Mmap { pid, .. } | ProcessChange::Scan { pid, .. } => {
                if let Some(root) = self.arrived_roots.remove(&(time, pid)) {
                    self.set_root(time, pid, root);
                }
            }
            _ => {}
        }
    }

    fn set_root(&mut self, time: u64, pid: u32, root: Arc<ProcessRoot>) {
        let is_same = |process: &JitProcess| {
            process.root.as_ref().is_none_or(|old| old.identity.is_same_process(&root.identity))
        };
        if !self.process_of(pid).and_then(|id| self.processes.get(&id)).is_some_and(is_same) {
            self.replace(time, pid, Some(JitProcess::default()));
        }
        if let Some(process) = self.process_of(pid).and_then(|id| self.processes.get_mut(&id)) {
            process.root = Some(root);
        }
    }

    /// Ends the process that has `pid`, and gives the pid to `new`.
    fn replace(&mut self, time: u64, pid: u32, new: Option<JitProcess>) {
        if let Some(old) = self.by_pid.remove(&pid).and_then(|id| self.processes.get_mut(&id)) {
            old.exited = Some(time);
        }
        if let Some(mut new) = new {
            (new.pid, self.last_id) = (pid, JitProcessId(self.last_id.0 + 1));
            self.by_pid.insert(pid, self.last_id);
            self.processes.insert(self.last_id, new);
        }
    }

    /// Returns the processes that are not known to have exited. One may come twice.
    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.by_pid.keys().chain(&self.pids_with_jit_memory).copied()
    }

    pub fn process_of(&self, pid: u32) -> Option<JitProcessId> {
        self.by_pid.get(&pid).copied()
    }

    /// Notes a sample in JIT code, so that the files of its process and its ancestors will be read.
    pub fn want_symbols(
        &mut self,
        id: JitProcessId,
        sample: &RawSample,
        space: &AddressSpace,
        files: &mut OpenFiles,
    ) {
        let mut next = Some(id);
        while let Some(process) = next.and_then(|id| self.processes.get_mut(&id)) {
            if next == Some(id) && process.last_sample <= process.read_until {
                if process.root.is_none() && process.exited.is_none() {
                    process.root = ProcessRoot::open(process.pid, files);
                }
                process.note_mappings(space);
            }
            process.last_sample = process.last_sample.max(sample.header.time);
            process.is_target |= !sample.is_waker();
            next = process.parent.map(|(parent, _)| parent);
        }
    }

    pub fn has_symbols(&self, id: JitProcessId, time: u64) -> bool {
        self.processes
            .get(&id)
            .is_none_or(|process| process.read_until >= time || process.failure.is_some())
    }

    pub fn has_symbol_at(&self, id: JitProcessId, address: u64, time: u64) -> bool {
        self.find(id, address, time).is_some()
    }

    /// Looks in the process's own tables, and then in those of its ancestors as of each fork.
    fn find(&self, mut id: JitProcessId, address: u64, mut time: u64) -> Option<SymbolId> {
        loop {
            let process = self.processes.get(&id)?;
            for (table, symbols) in process.tables.iter().enumerate() {
                if let Some(index) = symbols.find(address, time) {
                    return Some(SymbolId { process: id, table, index });
                }
            }
            (id, time) = process.parent?;
        }
    }

    fn symbol(&self, id: SymbolId) -> &JitSymbol {
        self.processes[&id.process].tables[id.table].get(id.index)
    }

    pub fn location(
        &mut self,
        id: JitProcessId,
        address: u64,
        time: u64,
        new_location: impl FnOnce() -> Id<Location>,
    ) -> Option<Id<Location>> {
        let (symbol, process) = (self.find(id, address, time), self.processes.get_mut(&id)?);
        let entry = process.sampled.entry(SampledAddress {
            address,
            symbol,
            was_read: process.read_until >= time,
        });
        let sampled =
            entry.or_insert_with(|| SampledLocation { location: new_location(), times: [time; 2] });
        sampled.times = [sampled.times[0].min(time), sampled.times[1].max(time)];
        Some(sampled.location)
    }

    /// Returns the symbol that all the samples of a location are now known to have been in. A runtime
    /// may say late that an address was reused, and the samples before and after that can then no
    /// longer be told apart.
    fn final_symbol(
        &self,
        id: JitProcessId,
        address: u64,
        sampled: &SampledLocation,
    ) -> Option<SymbolId> {
        // The part of the files that has not been read may say that the address was reused.
        if self.processes.get(&id)?.read_until < sampled.times[1] {
            return None;
        }
        let [first, last] = sampled.times.map(|time| self.find(id, address, time));
        (self.symbol(first?).name == self.symbol(last?).name).then_some(last?)
    }

    /// Takes in the responses that have arrived, and makes the requests that are due. With `until`,
    /// all that the samples up to that time need is due at once. Returns whether nothing is pending.
    pub fn poll(&mut self, until: Option<u64>) -> bool {
        self.requests.receive(&mut self.processes);
        for (&id, process) in
            self.processes.iter_mut().filter(|(_, process)| process.last_sample > 0)
        {
            if self.options.may_attach
                && process.is_target
                && !(self.walks_runtimes && process.may_be_walked())
            {
                self.requests.attach(
                    id,
                    process,
                    until.is_some_and(|until| process.attach.last_time < until),
                );
            }
            // A runtime that buffers its writes flushes them when it exits.
            let wanted = process.last_sample.max(until.or(process.exited).unwrap_or(0));
            self.requests.read(id, process, wanted, until.is_some());
        }
        self.requests.is_idle()
    }

    /// Under `--keep-code`, requests the machine code of the functions that have been sampled.
    pub fn fetch_code(&mut self) {
        for id in Vec::from_iter(self.processes.keys().copied().filter(|_| self.options.keep_code))
        {
            let sampled = self.processes[&id].sampled.iter();
            let symbols = Vec::from_iter(
                sampled.filter_map(|(key, sampled)| self.final_symbol(id, key.address, sampled)),
            );
            self.processes
                .entry(id)
                .and_modify(|process| self.requests.fetch_code(id, process, &symbols));
        }
    }

    /// Implements [`bpfprof_pipeline::JitSymbols::take_jit_modules`], and forgets exited processes.
    pub fn take_modules(&mut self, all: bool) -> Vec<JitModule> {
        let parents = FxHashSet::from_iter(
            self.processes.values().filter_map(|process| Some(process.parent?.0)),
        );
        let mut modules = Vec::new();
        for id in Vec::from_iter(self.processes.keys().copied()) {
            let process = &self.processes[&id];
            let is_unreadable =
                process.failure.as_ref().is_some_and(|failure| failure.count >= MAX_FAILED_READS);
            let is_read =
                |exit| process.last_sample == 0 || process.read_until >= exit || is_unreadable;
            let is_finished = !parents.contains(&id)
                && process
                    .exited
                    .is_some_and(|exit| now() > exit + LINGER_NANOSECONDS && is_read(exit));
            if (all || is_finished) && !process.sampled.is_empty() {
                modules.extend(self.take_module(id));
            }
            if is_finished {
                self.processes.remove(&id);
            }
        }
        modules
    }

    fn take_module(&mut self, id: JitProcessId) -> Option<JitModule> {
        let process = self.processes.get_mut(&id)?;
        let (sampled, runtime) = (std::mem::take(&mut process.sampled), process.runtime());
        let module = process.take_module(id, self.options.may_attach, self.walks_runtimes);
        let function = |symbol| names::function(&self.symbol(symbol).name, runtime);
        let locations = sampled.iter().map(|(key, sampled)| {
            (sampled.location, self.final_symbol(id, key.address, sampled).map(function))
        });
        Some(JitModule { module, locations: locations.collect() })
    }

    /// Returns the processes that have been attached to since the last call.
    pub fn take_attached(&mut self) -> Vec<Attached> {
        std::mem::take(&mut self.requests.attached)
    }

    /// Leaves the runtimes as they were found, and returns the overhead of the workers.
    pub fn finish(&mut self) -> Overhead {
        self.processes.drain().for_each(|(id, process)| self.requests.detach(id, &process));
        let deadline = now() + LINGER_NANOSECONDS;
        while !self.requests.is_idle() && now() < deadline && !signals::is_past_grace_period() {
            std::thread::sleep(std::time::Duration::from_millis(1));
            self.requests.receive(&mut self.processes);
        }
        std::mem::replace(&mut self.requests, RequestQueue::new(false)).finish()
    }
}
