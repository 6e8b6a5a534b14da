//! One process that has JIT code: the symbols that it has written, and the addresses that were sampled.

use std::sync::Arc;

use bpfprof_pipeline::JitProcessId;
use bpfprof_profile::{Id, Listing, Location, Module, ModuleKind, Unnamed};
use bpfprof_runtimes::RuntimeId;
use bpfprof_runtimes::attach::{AttachMode, AttachOutcome};
use bpfprof_runtimes::jit::reader::ReadPosition;
use bpfprof_runtimes::jit::{JitSymbol, JitSymbolTable};
use rustc_hash::FxHashMap;

use super::process_root::ProcessRoot;
use super::worker::SymbolBatches;
use crate::files::{AddressSpace, HeldFile, Region};

/// The symbols from one file of one process may take this much memory.
const MAX_TABLE_BYTES: usize = 128 << 20;
/// A file that stalls the worker holds up the files of all other processes. So after a failed read,
/// the next one waits this many times as long as that one took.
const RETRY_FACTOR: u64 = 10;

/// The indices of a process's two files, in each array that has an element for both.
pub const JITDUMP: usize = 0;
const PERF_MAP: usize = 1;

/// Identifies a symbol in one of the tables of one process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SymbolId {
    pub process: JitProcessId,
    pub table: usize,
    pub index: u32,
}

/// The samples at one address are kept apart for each symbol that the address seemed to have.
#[derive(PartialEq, Eq, Hash)]
pub struct SampledAddress {
    pub address: u64,
    pub symbol: Option<SymbolId>,
    /// Whether the process's files had been read up to the time of these samples.
    pub was_read: bool,
}

pub struct SampledLocation {
    pub location: Id<Location>,
    /// The times of the first and the last sample.
    pub times: [u64; 2],
}

/// The reads of a process's files that have failed since the last one that worked.
pub struct ReadFailure {
    pub reason: Unnamed,
    pub count: u32,
    pub retry_at: u64,
}

#[derive(Default)]
pub struct AttachState {
    pub count: u32,
    /// When the last attach began, and when the one before it did.
    pub last_time: u64,
    pub previous_time: u64,
    pub is_in_progress: bool,
    /// Whether the process has written a new perf map that has not been read yet.
    pub has_new_perf_map: bool,
    pub outcome: Option<AttachOutcome>,
    /// Whether the runtime's flags say that its code keeps frame pointers, once they have been read.
    pub keeps_frame_pointers: Option<bool>,
}

#[derive(Default)]
pub struct JitProcess {
    pub pid: u32,
    pub root: Option<Arc<ProcessRoot>>,
    /// The process from which this one inherited its code, and the time of the fork.
    pub parent: Option<(JitProcessId, u64)>,
    /// When the process exited or called exec.
    pub exited: Option<u64>,
    /// The process's runtime, and the region of that runtime's own code.
    pub runtime: Option<(RuntimeId, Region)>,
    pub jitdump: Option<Arc<HeldFile>>,

    pub tables: [JitSymbolTable; 2],
    pub positions: [ReadPosition; 2],
    /// All that the process had written by this time has been read.
    pub read_until: u64,
    pub is_being_read: bool,
    pub failure: Option<ReadFailure>,
    /// Whether any read has failed since [`Self::take_module`] was last called.
    pub has_had_failure: bool,
    /// The time of the latest sample in JIT code, or 0 if there has been none.
    pub last_sample: u64,
    /// Whether it has been sampled as a target. One that has only woken a target is not attached to.
    pub is_target: bool,

    pub attach: AttachState,
    pub sampled: FxHashMap<SampledAddress, SampledLocation>,
    /// Under `--keep-code`, the machine code of the sampled symbols, or `None` until it has been read.
    pub code: FxHashMap<SymbolId, Option<Listing>>,
}

impl JitProcess {
    /// Notes the runtime and the jitdump file that the process has mapped.
    pub fn note_mappings(&mut self, space: &AddressSpace) {
        self.runtime = space.runtime().map(|(runtime, region)| (runtime, region.clone()));
        let Some(root) = &self.root else { return };
        self.jitdump =
            space.jitdump(&root.identity.jitdump_name()).cloned().or(self.jitdump.take());
    }

    pub fn runtime(&self) -> Option<RuntimeId> {
        self.runtime.as_ref().map(|(runtime, _)| *runtime)
    }

    /// Whether its runtime has a step in the walk, and has not turned out to be a version that the step cannot read.
    pub fn may_be_walked(&self) -> bool {
        self.runtime.as_ref().is_some_and(|(runtime, Region { file, .. })| {
            runtime.walker().is_some() && file.as_ref().is_some_and(|file| file.may_be_walked())
        })
    }

    pub fn attach_mode(&self) -> Option<AttachMode> {
        Some(self.runtime()?.attacher()?.mode())
    }

    /// Returns where the next read of each file starts.
    pub fn next_positions(&mut self) -> [ReadPosition; 2] {
        if std::mem::take(&mut self.attach.has_new_perf_map) {
            self.positions[PERF_MAP] = ReadPosition::default();
        }
        self.positions.clone()
    }

    /// Takes in the result of a read that began at `began` and ended at `now`. Without `has_room`,
    /// the new symbols are dropped.
    pub fn add_read(
        &mut self,
        batches: Result<SymbolBatches, Unnamed>,
        [began, now]: [u64; 2],
        has_room: bool,
    ) {
        let (mut is_at_end, mut failed) = (true, batches.as_ref().err().copied());
        for (table, batch) in batches.into_iter().flat_map(|batches| *batches).enumerate() {
            match batch {
                Ok(batch) => {
                    let age_seconds =
                        jiff::Timestamp::now().as_duration().as_secs_f64() - batch.written_by;
                    let written_by = if batch.written_by > 0.0 {
                        now.saturating_sub((age_seconds * 1e9) as u64)
                    } else {
                        began
                    };
                    self.add_symbols(table, batch.symbols, [written_by, now], has_room);
                    self.positions[table] = batch.position;
                    is_at_end &= !batch.has_more;
                }
                Err(Unnamed::FileGone) => {}
                // A file that has never given a symbol has none that could be out of date.
                Err(Unnamed::FileUnreadable | Unnamed::Denied) if self.tables[table].bytes == 0 => {
                }
                Err(reason) => failed = Some(reason),
            }
        }
        if let Some(reason) = failed {
            self.has_had_failure = true;
            let count = self.failure.as_ref().map_or(1, |failure| failure.count.saturating_add(1));
            self.failure =
                Some(ReadFailure { reason, count, retry_at: now + (now - began) * RETRY_FACTOR });
        } else if is_at_end {
            (self.read_until, self.failure) = (began, None);
        }
    }

    fn add_symbols(
        &mut self,
        table: usize,
        symbols: Vec<JitSymbol>,
        [written_by, now]: [u64; 2],
        has_room: bool,
    ) {
        // A symbol without a time has appeared since the last read, or since the last listing.
        let is_listing = self.attach_mode() == Some(AttachMode::Listing);
        let earliest = if is_listing { self.attach.previous_time } else { self.read_until };
        let clock_offset = self.root.as_ref().map_or(0, |root| root.clocks.monotonic);
        let table = &mut self.tables[table];
        for symbol in symbols {
            let on_our_clock = symbol.since.checked_sub_signed(clock_offset);
            let time = on_our_clock.filter(|since| symbol.since != 0 && *since < now);
            let symbol = JitSymbol { since: time.unwrap_or(earliest), ..symbol };
            if !has_room || table.bytes > MAX_TABLE_BYTES || table.has_dropped_any() {
                table.drop_symbol(&symbol);
            } else if time.is_none() && (!is_listing || self.failure.is_some()) {
                table.add_undated(symbol, written_by);
            } else {
                table.add(symbol);
            }
        }
    }

    /// Returns the profile's module for this process's JIT code, with the machine code kept so far.
    pub fn take_module(
        &mut self,
        id: JitProcessId,
        may_attach: bool,
        walks_runtimes: bool,
    ) -> Module {
        let (path, build_id) = match (&self.root, self.positions[JITDUMP].jitdump_id.clone()) {
            (Some(root), jitdump_id) if !jitdump_id.is_empty() => {
                let mapped =
                    self.jitdump.as_ref().map(|file| file.path.to_string_lossy().into_owned());
                (mapped.unwrap_or(format!("/tmp/{}", root.identity.jitdump_name())), jitdump_id)
            }
            _ => ("[jit]".into(), format!("{:08x}{:016x}", self.pid, id.0)),
        };
        let remedy = self.remedy(may_attach, walks_runtimes).unwrap_or_default();
        let unnamed = match self.failure.as_ref().map(|failure| failure.reason) {
            Some(limit @ (Unnamed::OpenFileLimit | Unnamed::ProcessLimit)) => limit,
            _ if remedy.is_empty() => Unnamed::OutsideAnyFile,
            _ => Unnamed::NoCodeMap,
        };
        self.has_had_failure = self.failure.is_some();
        let mut listings = Vec::from_iter(std::mem::take(&mut self.code).into_values().flatten());
        listings.sort_by_key(|listing| listing.address);
        // A process of no known runtime that writes symbols for perf is taken to keep frame pointers for it too.
        let may_hide_callers = match self.runtime().map(|runtime| runtime.frame_pointer_option()) {
            Some(option) => option.is_some() && self.attach.keeps_frame_pointers != Some(true),
            None => self.parent.is_none() && self.tables.iter().all(|table| table.bytes == 0),
        };
        Module {
            kind: ModuleKind::Jit,
            may_hide_callers,
            debug_info_error: None,
            path,
            build_id,
            unnamed,
            remedy,
            listings,
            segments: Vec::new(),
        }
    }

    /// Returns what the user can do about this process's unsymbolized JIT code.
    fn remedy(&self, may_attach: bool, walks_runtimes: bool) -> Option<String> {
        if self.tables.iter().any(JitSymbolTable::has_dropped_any) {
            return Some("a perf map or jitdump file has more names than the limit of 128 MiB, or for all processes 512 MiB or an eighth of the memory that bpfprof can get, and the later ones are lost; restart the process, or select fewer".into());
        } else if self.has_had_failure {
            return Some("a perf map or jitdump file could not be read for a time; it must stay a regular file of the process's user or root, and under 4 GiB".into());
        } else if self.read_until == 0 {
            return Some("the recording ended before a perf map or jitdump file had been read; record for longer".into());
        }
        let (runtime, has_symbols) =
            (self.runtime()?, self.tables.iter().any(|table| table.bytes > 0));
        let name = runtime.name();
        Some(match (self.attach_mode(), &self.attach.outcome) {
            (_, Some(AttachOutcome::Refused(advice))) => advice.clone(),
            _ if walks_runtimes && self.may_be_walked() && runtime.walks_jit_code() => {
                format!(
                    "{name} processes are read only once they have started, and without root only with CAP_SYS_PTRACE"
                )
            }
            (Some(_), _) if !may_attach => {
                format!("{name} processes were not asked for their names; --attach all asks them")
            }
            (mode, _) if has_symbols && mode != Some(AttachMode::Listing) => {
                format!("{name} has not written names for this code, or not yet")
            }
            _ => runtime.jit_symbols_advice().into(),
        })
    }
}

#[test]
fn after_a_failed_read_a_reused_address_is_unknown_until_the_next_good_one() {
    use bpfprof_runtimes::jit::reader::SymbolBatch;
    let read = |symbols: [(u64, &str); 2]| {
        let symbols =
            symbols.map(|(start, name)| JitSymbol::new(start, 8, name.as_bytes()).unwrap()).into();
        Ok(Box::new([
            Err(Unnamed::FileGone),
            Ok(SymbolBatch { symbols, ..SymbolBatch::default() }),
        ]))
    };
    let mut process = JitProcess::default();
    process.add_read(read([(0, "old"), (16, "same")]), [10, 11], true);
    process.add_read(Err(Unnamed::FileUnreadable), [20, 25], true);
    assert_eq!(process.read_until, 10);
    process.add_read(read([(0, "new"), (32, "added")]), [90, 91], true);
    let table = &process.tables[PERF_MAP];
    let name =
        |(address, time)| table.find(address, time).map(|index| table.get(index).name.as_str());
    assert_eq!(
        [(0, 9), (0, 50), (0, 90), (16, 50), (32, 50)].map(name),
        [Some("old"), None, Some("new"), Some("same"), Some("added")]
    );
    assert!(process.read_until == 90 && process.failure.is_none());
}
