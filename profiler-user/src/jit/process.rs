//! One process that makes code: what it has said of it, and which addresses were sampled.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::attach::{Outcome, dotnet};
use super::entry::Entry;
use super::home::Home;
use super::reading::{Batch, Cursor};
use super::table::Table;
use crate::process::{AddressSpace, File, Files, Region, Runtime};
use crate::profile::{Id, Listing, Location, Module, ModuleKind, Unnamed};

/// The memory for one process's names, in each of its two files.
const MAX_TABLE_BYTES: usize = 128 << 20;

/// Which process, for as long as it runs one program.
pub type Number = u64;
/// An entry: its process, which of its tables, and its index.
pub type Found = (Number, usize, u32);
pub const DUMP: usize = 0;
const MAP: usize = 1;

/// An address while it seemed to be one function's.
pub struct Site {
    pub location: Id<Location>,
    /// The times of its first and last samples.
    pub times: [u64; 2],
}

#[derive(Default)]
pub struct Process {
    pub pid: u32,
    pub home: Option<Arc<Home>>,
    /// Whose code it started with, and when.
    pub parent: Option<(Number, u64)>,
    pub ended: Option<u64>,
    pub runtime: Option<(Runtime, Region)>,
    pub dump: Option<Arc<File>>,

    pub tables: [Table; 2],
    pub cursors: [Cursor; 2],
    /// What it had written by then has been read.
    pub read_until: u64,
    pub is_reading: bool,
    pub last_sample: u64,

    pub asking: Asking,
    pub sites: FxHashMap<(u64, Option<Found>), Site>,
    /// Under `--keep-code`, the sampled functions' bytes: `None` until they have been read.
    pub code: FxHashMap<Found, Option<Listing>>,
}

#[derive(Default)]
pub struct Asking {
    pub count: u32,
    /// When it was last asked, and the time before.
    pub times: [u64; 2],
    pub is_under_way: bool,
    /// Its map has been written anew since it was last read.
    pub has_news: bool,
    pub outcome: Option<Outcome>,
}

impl Process {
    /// A runtime maps its jitdump file, so that profilers see it.
    pub fn look_at(&mut self, space: &AddressSpace, files: &Files) {
        self.runtime = Runtime::of(space, files);
        let Some(home) = &self.home else { return };
        let name = home.identity.dump_name();
        let mut mapped = space.regions().filter_map(|region| Some(files.get(region.file?)));
        self.dump = mapped.find(|file| file.path.ends_with(&name)).cloned().or(self.dump.take());
    }

    pub fn runtime(&self) -> Option<Runtime> {
        self.runtime.map(|(runtime, _)| runtime)
    }

    /// Takes in a reading that began at `time`.
    pub fn take_in(&mut self, batches: [Option<Batch>; 2], time: u64, has_room: bool) {
        // A JVM lists its code only when it is asked.
        let unseen_since = if self.runtime() == Some(Runtime::Jvm) {
            self.asking.times[1]
        } else {
            self.read_until
        };
        let mut is_done = true;
        for (index, batch) in batches.into_iter().enumerate() {
            let (Some(batch), table) = (batch, &mut self.tables[index]) else { continue };
            if !has_room || table.bytes > MAX_TABLE_BYTES {
                // What it says from here on is not known, so nothing older may pass for it.
                if !batch.entries.is_empty() {
                    table.close(unseen_since);
                }
                continue;
            }
            for entry in batch.entries {
                let is_dated = (1..crate::capture::now()).contains(&entry.since);
                table.add(Entry {
                    since: if is_dated { entry.since } else { unseen_since },
                    ..entry
                });
            }
            self.cursors[index] = batch.cursor;
            is_done &= !batch.has_more;
        }
        if is_done {
            self.read_until = time;
        }
    }

    pub fn cursors_to_read_from(&mut self) -> [Cursor; 2] {
        if std::mem::take(&mut self.asking.has_news) {
            self.cursors[MAP] = Cursor::default();
        }
        self.cursors.clone()
    }

    pub fn module(&mut self, number: Number, may_ask: bool) -> Module {
        let (path, build_id) = match (&self.home, self.cursors[DUMP].id.clone()) {
            (Some(home), id) if !id.is_empty() => {
                let mapped =
                    self.dump.as_ref().map(|file| file.path.to_string_lossy().into_owned());
                (mapped.unwrap_or(format!("/tmp/{}", home.identity.dump_name())), id)
            }
            _ => ("[jit]".into(), format!("{:08x}{number:016x}", self.pid)),
        };
        let remedy = self.remedy(may_ask).unwrap_or_default();
        let mut listings = Vec::from_iter(std::mem::take(&mut self.code).into_values().flatten());
        listings.sort_by_key(|listing| listing.address);
        Module {
            kind: ModuleKind::Jit,
            path,
            build_id,
            unnamed: if remedy.is_empty() { Unnamed::OutsideAnyFile } else { Unnamed::NoCodeMap },
            remedy,
            listings,
            segments: Vec::new(),
        }
    }

    fn remedy(&self, may_ask: bool) -> Option<String> {
        let (runtime, has_names) =
            (self.runtime()?, self.tables.iter().any(|table| table.bytes > 0));
        Some(match (runtime, &self.asking.outcome) {
            (_, Some(Outcome::Refused(why))) => why.clone(),
            (Runtime::Jvm | Runtime::DotNet, _) if !may_ask => format!(
                "{} processes were not asked for their names; --attach all asks them",
                runtime.name()
            ),
            (Runtime::Jvm, _) => "the JVM ended or was busy before it had listed this code; start it with -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit".into(),
            _ if has_names => format!("{} has not written names for this code, or not yet", runtime.name()),
            (Runtime::DotNet, _) => dotnet::REMEDY.into(),
            (Runtime::Node, _) => "start Node with --perf-basic-prof --interpreted-frames-native-stack".into(),
            (Runtime::Erlang, _) => "start Erlang with +JPperf true, and a /tmp that it can write to".into(),
            (Runtime::Php, _) => "PHP names its JIT's code with -d opcache.jit_debug=16, and that of regular expressions never".into(),
(Runtime::Python, _) => "Python names its functions in a /tmp that it can write to, and not those from before a fork".into(),
        })
    }
}
