//! Names JIT code from the perf maps that the recorded processes have left behind.

use std::fs::Metadata;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bpfprof_pipeline::JitModule;
use bpfprof_profile::{Id, Location, Module, ModuleKind, Unnamed};
use bpfprof_runtimes::RuntimeId;
use bpfprof_runtimes::jit::{JitSymbol, JitSymbolTable, names, perf_map};
use rustc_hash::FxHashMap;

use super::records::Header;
use crate::os::files::{open_path_as_user, open_path_nofollow, reopen_regular};

/// This many bytes of all maps together are read.
const MAX_BYTES: u64 = 256 << 20;
/// A map has no times, so every symbol and every sample gets this one. An address that was used again is then unknown.
const TIME: u64 = 1;
const REMEDY: &str = "the process's perf map lacks the code, or lists several functions at its address; record with bpfprof, which reads names while they hold";

pub struct PerfMaps {
    folders: Vec<PathBuf>,
    /// The users whose maps in `/tmp` are believed. There are none if another host's processes were recorded.
    owners: Vec<u32>,
    bytes_left: u64,
    /// A process that has no map has `None`.
    processes: FxHashMap<u32, Option<PerfMap>>,
}

struct PerfMap {
    symbols: JitSymbolTable,
    locations: FxHashMap<u64, Id<Location>>,
}

impl PerfMaps {
    pub fn new(header: &Header, recording: &Metadata, debug_dirs: &[PathBuf]) -> Self {
        let owners = [0, recording.uid(), rustix::process::getuid().as_raw()];
        let owners = if header.is_of_this_host() { owners.into() } else { Vec::new() };
        Self {
            folders: debug_dirs.into(),
            owners,
            bytes_left: MAX_BYTES,
            processes: FxHashMap::default(),
        }
    }

    /// Reads the map of a process that has mapped anonymous code.
    pub fn look_for(&mut self, pid: u32) {
        if !self.processes.contains_key(&pid) {
            let process =
                self.read(pid).map(|symbols| PerfMap { symbols, locations: FxHashMap::default() });
            self.processes.insert(pid, process);
        }
    }

    /// A map that cannot be read counts as none, and its process's JIT code as unknown.
    fn read(&mut self, pid: u32) -> Option<JitSymbolTable> {
        let name = format!("perf-{pid}.map");
        let given = |folder: &PathBuf| {
            reopen_regular(open_path_as_user(folder.join(&name)).ok()?.as_fd()).ok()
        };
        let in_tmp = || {
            let located =
                open_path_nofollow(rustix::fs::CWD, Path::new("/tmp").join(&name)).ok()?;
            reopen_regular(located.as_fd()).ok().filter(|file| {
                file.metadata().is_ok_and(|status| self.owners.contains(&status.uid()))
            })
        };
        let (file, mut text) = (self.folders.iter().find_map(given).or_else(in_tmp)?, Vec::new());
        // A part of a map cannot show that an address was used again.
        self.bytes_left = self.bytes_left.checked_sub(file.metadata().ok()?.len())?;
        file.take(MAX_BYTES).read_to_end(&mut text).ok()?;
        let mut table = JitSymbolTable::default();
        for symbol in perf_map::parse(&text) {
            table.add_undated(JitSymbol { since: TIME, ..symbol }, u64::MAX);
        }
        Some(table)
    }

    pub fn has_map(&self, pid: u32) -> bool {
        matches!(self.processes.get(&pid), Some(Some(_)))
    }

    pub fn location(
        &mut self,
        pid: u32,
        address: u64,
        new: impl FnOnce() -> Id<Location>,
    ) -> Option<Id<Location>> {
        Some(*self.processes.get_mut(&pid)?.as_mut()?.locations.entry(address).or_insert_with(new))
    }

    pub fn take_modules(&mut self) -> Vec<JitModule> {
        let module = |(pid, process): (u32, Option<PerfMap>)| {
            let PerfMap { symbols, locations } =
                process.filter(|process| !process.locations.is_empty())?;
            let function = |address| {
                let symbol = symbols.get(symbols.find(address, TIME)?);
                Some(names::function(&symbol.name, RuntimeId::all()))
            };
            let module = Module {
                kind: ModuleKind::Jit,
                path: "[jit]".into(),
                build_id: format!("{pid:08x}"),
                unnamed: Unnamed::NoCodeMap,
                remedy: REMEDY.into(),
                ..Module::default()
            };
            Some(JitModule {
                module,
                locations: locations
                    .into_iter()
                    .map(|(address, id)| (id, function(address)))
                    .collect(),
            })
        };
        self.processes.drain().filter_map(module).collect()
    }
}
