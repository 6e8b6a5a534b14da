//! What the pipeline needs from the machine whose events it processes.

use std::path::Path;
use std::sync::Arc;

use bpfprof_binary::symbols::Symbolized;
use bpfprof_profile::{Function, Id, Location, Module, Unnamed};
use bpfprof_runtimes::RuntimeId;

use crate::address_space::{AddressSpace, ProcessChange};
use crate::kernel::KernelModule;
use crate::unwind::UnwindRequest;
use crate::{Mapping, RawSample, SampledWait, ServiceName};

/// Identifies one version of one mapped file. No id is used twice in a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(pub u64);

/// A host's handle on a mapped file. The pipeline keeps a clone for as long as it needs the file.
pub trait MappedFile {
    fn id(&self) -> FileId;

    /// The path as the process that mapped the file saw it.
    fn path(&self) -> &Path;

    /// The runtime whose own code the file holds.
    fn runtime(&self) -> Option<RuntimeId> {
        RuntimeId::of_file(self.path())
    }

    /// Returns what the summary says of the file's runtime. A host that has inspected the file knows
    /// the version, and is not misled by the file's name.
    fn runtime_label(&self) -> Option<RuntimeLabel> {
        self.runtime().map(RuntimeLabel::from)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuntimeLabel {
    pub runtime: RuntimeId,
    pub version: Option<Arc<str>>,
    /// Whether the frames of this version or build are known not to be walked.
    pub is_unsupported: bool,
}

impl From<RuntimeId> for RuntimeLabel {
    fn from(runtime: RuntimeId) -> Self {
        Self { runtime, version: None, is_unsupported: false }
    }
}

/// The response to one call of [`Host::submit_symbols`].
pub struct SymbolResponse {
    pub file: FileId,
    /// How many offsets the request had.
    pub offsets: usize,
    pub result: Result<Symbolized, Unnamed>,
}

/// The machine that the events happened on.
///
/// Unwinding and symbolization parse untrusted files, which may be slow, so each is split into
/// submitting a request and taking its response later. Responses come in the order of their requests.
pub trait Host: JitSymbols<Self::File> {
    type File: MappedFile + Clone;

    /// The present time, on the clock of the events.
    fn now(&self) -> u64;

    /// Opens the file behind a mapping of the thread `tid`, and returns `None` for anonymous memory.
    /// This is called as soon as the event arrives, because the process may exit at any moment.
    /// `mapped_at` is the time of the `mmap`, or `None` for a mapping that a scan found.
    fn open_mapping(
        &mut self,
        tid: u32,
        mapping: &Mapping,
        mapped_at: Option<u64>,
    ) -> Option<Self::File>;

    /// Returns what the kernel prints for an address with `%pS`: `name+0x10/0x80 [module]`.
    fn kernel_symbol(&mut self, address: u64) -> Option<String>;

    /// Returns the kernel modules that are loaded now.
    fn kernel_modules(&mut self) -> Vec<KernelModule>;

    /// Has a sample's walk finished, with [`crate::unwind::finish_walk`], and the request's
    /// functions read.
    fn submit_unwind(&mut self, request: UnwindRequest<Self::File>);

    fn take_unwound(&mut self) -> Vec<UnwindRequest<Self::File>>;

    /// Whether a thread has not run since it was listed with this open wait.
    fn is_still_blocked(&self, _wait: &SampledWait) -> bool {
        true
    }

    /// Tells the host that a process has mapped more since its last unwind request.
    fn outdate_mappings(&mut self, _pid: u32) {}

    /// Tells the host that all it has been told of a process is no longer true.
    fn forget_process(&mut self, _pid: u32) {}

    /// Tells the host that a process has mapped a file that may be a runtime with a step in the BPF
    /// program, so that its frames can be walked from the first sample on.
    fn prepare_runtime(&mut self, _pid: u32, _space: &Arc<AddressSpace<Self::File>>) {}

    /// Starts to read the name of a process's service, if this host reads them.
    fn read_service_name(&mut self, _pid: u32) -> Option<ServiceName> {
        None
    }

    /// Has offsets of a file symbolized. An offset is submitted again only after it has been evicted.
    fn submit_symbols(&mut self, file: Self::File, file_offsets: Vec<u64>);

    fn take_symbols(&mut self) -> Vec<SymbolResponse>;
}

/// Identifies a process that has JIT code, from one exec to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct JitProcessId(pub u64);

/// One process's sampled JIT code, and the function that each of its locations turned out to be in.
pub struct JitModule {
    pub module: Module,
    pub locations: Vec<(Id<Location>, Option<Function>)>,
}

/// The part of a [`Host`] that knows the symbols of JIT code. With the default methods, a host knows
/// none, and a frame in JIT code is unknown.
pub trait JitSymbols<F> {
    /// Called as soon as a change arrives, while its process is most likely still alive.
    fn change_arrived(&mut self, _time: u64, _change: &ProcessChange<F>) {}

    /// Called for each change again, in the order of their times.
    fn change_applied(&mut self, _time: u64, _change: &ProcessChange<F>) {}

    /// Returns `None` if the process has no JIT code, as of the last change that was applied.
    fn jit_process(&self, _pid: u32) -> Option<JitProcessId> {
        None
    }

    /// Asks for the process's JIT symbols to be read up to the time of a sample.
    fn want_jit_symbols(
        &mut self,
        _process: JitProcessId,
        _sample: &RawSample,
        _space: &AddressSpace<F>,
    ) {
    }

    /// Whether a sample of this time has no more JIT symbols to wait for.
    fn has_jit_symbols(&self, _process: JitProcessId, _time: u64) -> bool {
        true
    }

    fn has_jit_symbol_at(&self, _process: JitProcessId, _address: u64, _time: u64) -> bool {
        false
    }

    /// Returns the location of the code that was at `address` at `time`. `new_location` makes a
    /// location that has no function yet.
    fn jit_location(
        &mut self,
        _process: JitProcessId,
        _address: u64,
        _time: u64,
        _new_location: impl FnOnce() -> Id<Location>,
    ) -> Option<Id<Location>> {
        None
    }

    /// Returns the functions of the locations in processes that have exited, or with `all`, of those
    /// in every process. The host then forgets these locations.
    fn take_jit_modules(&mut self, _all: bool) -> Vec<JitModule> {
        Vec::new()
    }
}

impl<F: MappedFile + ?Sized> MappedFile for Arc<F> {
    fn id(&self) -> FileId {
        F::id(self)
    }

    fn path(&self) -> &Path {
        F::path(self)
    }

    fn runtime(&self) -> Option<RuntimeId> {
        F::runtime(self)
    }

    fn runtime_label(&self) -> Option<RuntimeLabel> {
        F::runtime_label(self)
    }
}

/// A file that is nothing but its id and its path, for a host that keeps the contents elsewhere.
impl MappedFile for (FileId, Arc<Path>) {
    fn id(&self) -> FileId {
        self.0
    }

    fn path(&self) -> &Path {
        &self.1
    }
}
