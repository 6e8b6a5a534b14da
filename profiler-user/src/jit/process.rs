//! One process that makes code: what it has said of it, and which addresses were sampled.

use std::sync::Arc;

use bpfprof_profile::{Id, Listing, Location, Module, ModuleKind, Unnamed};
use rustc_hash::FxHashMap;

use super::attach::{Outcome, dotnet};
use super::entry::Entry;
use super::home::Home;
use super::reading::Cursor;
use super::table::Table;
use super::worker::Batches;
use crate::process::{AddressSpace, File, Region, Runtime};

/// The memory for one process's names, in each of its two files.
const MAX_TABLE_BYTES: usize = 128 << 20;
/// A file that stalls the worker holds up every other process's, so after a failed reading the next
/// waits this many times as long as that took.
const RETRY_FACTOR: u64 = 10;

/// Which process, for as long as it runs one program.
pub type Number = u64;
/// An entry: its process, which of its tables, and its index.
pub type Found = (Number, usize, u32);
pub const DUMP: usize = 0;
const MAP: usize = 1;

/// An address, what it seemed to be, and whether the files had been read up to that time.
pub type SiteKey = (u64, Option<Found>, bool);

/// Readings of the files that have failed since the last one that worked.
pub struct Failure {
    pub reason: Unnamed,
    pub count: u32,
    pub retry_at: u64,
}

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
    pub failure: Option<Failure>,
    /// Whether any reading has failed since its code was last named.
    pub has_had_failure: bool,
    pub last_sample: u64,

    pub asking: Asking,
    pub sites: FxHashMap<SiteKey, Site>,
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
    pub fn look_at(&mut self, space: &AddressSpace) {
        self.runtime = space.runtime().map(|(runtime, region)| (runtime, region.clone()));
        let Some(home) = &self.home else { return };
        self.dump = space.jit_dump(&home.identity.dump_name()).cloned().or(self.dump.take());
    }

    pub fn runtime(&self) -> Option<Runtime> {
        self.runtime.as_ref().map(|(runtime, _)| *runtime)
    }

    /// Takes in a reading that began at `time` and ended at `now`.
    pub fn take_in(
        &mut self,
        batches: Result<Batches, Unnamed>,
        [time, now]: [u64; 2],
        has_room: bool,
    ) {
        let (mut is_done, mut failed) = (true, batches.as_ref().err().copied());
        for (index, batch) in batches.into_iter().flat_map(|batches| *batches).enumerate() {
            match batch {
                Ok(batch) => {
                    let ago = jiff::Timestamp::now().as_duration().as_secs_f64() - batch.written_by;
                    let written_by = if batch.written_by > 0.0 {
                        now.saturating_sub((ago * 1e9) as u64)
                    } else {
                        time
                    };
                    self.add(index, batch.entries, [written_by, now], has_room);
                    self.cursors[index] = batch.cursor;
                    is_done &= !batch.has_more;
                }
                Err(Unnamed::FileGone) => {}
                // A file that never gave a name has none that could be out of date.
                Err(Unnamed::FileUnreadable | Unnamed::Denied) if self.tables[index].bytes == 0 => {
                }
                Err(reason) => failed = Some(reason),
            }
        }
        if let Some(reason) = failed {
            self.has_had_failure = true;
            let count = self.failure.as_ref().map_or(1, |failure| failure.count.saturating_add(1));
            self.failure =
                Some(Failure { reason, count, retry_at: now + (now - time) * RETRY_FACTOR });
        } else if is_done {
            (self.read_until, self.failure) = (time, None);
        }
    }

    fn add(
        &mut self,
        index: usize,
        entries: Vec<Entry>,
        [written_by, now]: [u64; 2],
        has_room: bool,
    ) {
        // A JVM lists its code only when it is asked.
        let is_jvm = self.runtime() == Some(Runtime::Jvm);
        let unseen_since = if is_jvm { self.asking.times[1] } else { self.read_until };
        let clock_offset = self.home.as_ref().map_or(0, |home| home.clocks.monotonic);
        let table = &mut self.tables[index];
        for entry in entries {
            let on_our_clock = entry.since.checked_sub_signed(clock_offset);
            let date = on_our_clock.filter(|since| entry.since != 0 && *since < now);
            let entry = Entry { since: date.unwrap_or(unseen_since), ..entry };
            if !has_room || table.bytes > MAX_TABLE_BYTES || table.has_lost_any() {
                table.lose(&entry);
            } else if date.is_none() && (!is_jvm || self.failure.is_some()) {
                table.add_late(entry, written_by);
            } else {
                table.add(entry);
            }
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
        self.has_had_failure = self.failure.is_some();
        let mut listings = Vec::from_iter(std::mem::take(&mut self.code).into_values().flatten());
        listings.sort_by_key(|listing| listing.address);
        Module {
            kind: ModuleKind::Jit,
            path,
            build_id,
            unnamed: match self.failure.as_ref().map(|failure| failure.reason) {
                Some(limit @ (Unnamed::OpenFileLimit | Unnamed::ProcessLimit)) => limit,
                _ if remedy.is_empty() => Unnamed::OutsideAnyFile,
                _ => Unnamed::NoCodeMap,
            },
            remedy,
            listings,
            segments: Vec::new(),
        }
    }

    fn remedy(&self, may_ask: bool) -> Option<String> {
        if self.tables.iter().any(Table::has_lost_any) {
            return Some("a perf map or jitdump file has more names than the limit of 128 MiB, or for all processes 512 MiB or an eighth of the memory that bpfprof can get, and the later ones are lost; restart the process, or select fewer".into());
        } else if self.has_had_failure {
            return Some("a perf map or jitdump file could not be read for a time; it must stay a regular file of the process's user or root, and under 4 GiB".into());
        } else if self.read_until == 0 {
            return Some("the recording ended before a perf map or jitdump file had been read; record for longer".into());
        }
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
