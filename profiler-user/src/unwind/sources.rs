//! Gets what a walk needs to know of a region from the worker, and remembers it.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bpfprof_profile::{Overhead, Unnamed};
use indexmap::IndexSet;
use profiler_ebpf::tables::{FILE_BITS, Interpreter, PAGE_BYTES, generated};
use profiler_ebpf::unwind::{Rule, base};
use rustc_hash::FxHashMap;

use super::Layout;
use super::interpreters::Found;
use super::trampolines::ARENA_BYTES;
use super::worker::{Answer, Question, SUBCOMMAND};
use crate::os::{capabilities, limits};
use crate::process::{File, FileId, Region, Runtime};
use crate::worker::{Opener, Worker};

const TIME_FOR_ONE_PAGE: Duration = Duration::from_secs(5);
/// Kinds of arena are numbered from here, far above any file.
const FIRST_ARENA: u64 = 1 << (FILE_BITS - 1);
const MAX_ARENA_KINDS: usize = 16;
const MAX_KNOWN: usize = 4096;

pub struct Sources {
    worker: Worker,
    /// The files that the worker has been asked about.
    files: FxHashMap<FileId, Known>,
    /// The pages of each kind of arena.
    arenas: IndexSet<Vec<Vec<Rule>>>,
    /// The numbers of Python's generated regions, by start and serial.
    generated: FxHashMap<(u64, u64), u64>,
}

#[derive(Default)]
struct Known {
    /// Whether it crashed or stalled the worker.
    has_failed: bool,
    /// `None` until the worker has looked for one.
    interpreter: Option<Option<Found>>,
}

impl Sources {
    pub fn new() -> Self {
        let mut worker = Worker::new(SUBCOMMAND, TIME_FOR_ONE_PAGE);
        worker.warm_up();
        let (files, arenas, generated) = Default::default();
        Self { worker, files, arenas, generated }
    }

    pub fn cost(self) -> Overhead {
        self.worker.finish()
    }

    /// The number of the region's tables, and where in them it starts.
    pub fn tables_of(&mut self, pid: u32, layout: &Layout, region: &Region) -> (u64, u64) {
        if let Some(file) = &region.file {
            return (file.id.0 + 1, region.file_offset);
        }
        match layout.space.runtime().map(|(runtime, _)| runtime) {
            Some(Runtime::Erlang) => (generated::ON_OWN_STACK, 0),
            Some(Runtime::Python) if region.is_generated() => (self.arena(pid, region), 0),
            _ => (generated::PLAIN, 0),
        }
    }

    fn arena(&mut self, pid: u32, region: &Region) -> u64 {
        if self.generated.len() >= MAX_KNOWN {
            self.generated.clear();
        }
        *self.generated.entry((region.start, region.serial)).or_insert_with(|| {
            let memory = Opener::new(move |()| {
                let _sampler = capabilities::raise();
                std::fs::File::open(format!("/proc/{pid}/mem")).map_err(limits::reason_for)
            });
            let question = Question::Trampolines { start: region.start };
            let answer = self.worker.ask(&question, &[], Some(&memory));
            let pages = Vec::from_iter(answer.iter().flat_map(Answer::pages));
            let has_room = self.arenas.len() < MAX_ARENA_KINDS || self.arenas.contains(&pages);
            if pages.len() as u64 != ARENA_BYTES / PAGE_BYTES || !has_room {
                return generated::PLAIN;
            }
            FIRST_ARENA + self.arenas.insert_full(pages).0 as u64
        })
    }

    /// Frame pointers, where nothing better can be had.
    pub fn page(&mut self, number: u64, file: Option<&Arc<File>>, page: u64) -> Vec<Rule> {
        let Some(file) = file else {
            // Arenas that are next to each other make one region.
            let pages = &self.arenas[(number - FIRST_ARENA) as usize];
            return pages[page as usize % pages.len()].clone();
        };
        let answer = self.ask(file, &Question::Page { key: file.id.0, stamp: file.stamp, page });
        answer.pages().next().unwrap_or_else(|| vec![Rule::plain(base::GUESS)])
    }

    pub fn interpreter(&mut self, region: &Region) -> Option<Interpreter> {
        let file = region.file.as_ref()?;
        let known = self.files.get(&file.id).and_then(|known| known.interpreter);
        let found = known.unwrap_or_else(|| self.ask(file, &Question::Interpreter).interpreter);
        self.files.entry(file.id).or_default().interpreter = Some(found);
        found?.within(region)
    }

    pub fn forget(&mut self, files: &[FileId]) {
        let asked = files.iter().filter(|id| self.files.remove(id).is_some());
        let keys = Vec::from_iter(asked.map(|id| id.0));
        if !keys.is_empty() {
            let _: Option<Answer> = self.worker.tell(&Question::Forget { keys });
        }
    }

    fn ask(&mut self, file: &Arc<File>, question: &Question) -> Answer {
        let known = self.files.entry(file.id).or_default();
        let Some(located) = file.locate().ok().filter(|_| !known.has_failed) else {
            return Answer::default();
        };
        let file = file.clone();
        let opener = Opener::new(move |()| file.open());
        let answer = self.worker.ask(question, &[located.as_fd()], Some(&opener));
        known.has_failed = answer.as_ref().err() == Some(&Unnamed::FileUnreadable);
        answer.unwrap_or_default()
    }
}
