//! Gets what a walk needs to know of a region from the worker, and remembers it.

use std::os::fd::AsFd;
use std::time::Duration;

use indexmap::IndexSet;
use profiler_ebpf::tables::{Interpreter, PAGE_BYTES, generated};
use profiler_ebpf::unwind::{Rule, base};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Layout;
use super::interpreters::Found;
use super::trampolines::ARENA_BYTES;
use super::worker::{Answer, Question, SUBCOMMAND};
use crate::process::{File, Region, Runtime};
use crate::profile::{Id, Overhead};
use crate::worker::Worker;

const TIME_FOR_ONE_PAGE: Duration = Duration::from_secs(5);
/// Kinds of arena are numbered from here, far above any file.
const FIRST_ARENA: u64 = 1 << 31;
const MAX_ARENA_KINDS: usize = 16;
const MAX_KNOWN: usize = 4096;

pub struct Sources {
    worker: Worker,
    /// Files that crashed or stalled the worker.
    hopeless: FxHashSet<Id<File>>,
    interpreters: FxHashMap<Id<File>, Option<Found>>,
    /// The pages of each kind of arena.
    arenas: IndexSet<Vec<Vec<Rule>>>,
    /// The numbers of Python's generated regions, by start and serial.
    generated: FxHashMap<(u64, u32), u64>,
}

impl Sources {
    pub fn new() -> Self {
        let mut worker = Worker::new(SUBCOMMAND, TIME_FOR_ONE_PAGE);
        worker.warm_up();
        let (hopeless, interpreters, arenas, generated) = Default::default();
        Self { worker, hopeless, interpreters, arenas, generated }
    }

    pub fn cost(self) -> Overhead {
        self.worker.finish()
    }

    /// The number of the region's tables, and where in them it starts.
    pub fn tables_of(&mut self, pid: u32, layout: &Layout, region: &Region) -> (u64, u64) {
        match (region.file, layout.runtime) {
            (Some(id), _) => (id.index() as u64 + 1, region.file_offset),
            (None, Some(Runtime::Erlang)) => (generated::ON_OWN_STACK, 0),
            (None, Some(Runtime::Python)) if region.is_generated() => (self.arena(pid, region), 0),
            (None, _) => (generated::PLAIN, 0),
        }
    }

    fn arena(&mut self, pid: u32, region: &Region) -> u64 {
        if self.generated.len() >= MAX_KNOWN {
            self.generated.clear();
        }
        *self.generated.entry((region.start, region.serial)).or_insert_with(|| {
            let answer = self.worker.ask(&Question::Trampolines { pid, start: region.start }, &[]);
            let pages = Vec::from_iter(answer.iter().flat_map(Answer::pages));
            let has_room = self.arenas.len() < MAX_ARENA_KINDS || self.arenas.contains(&pages);
            if pages.len() as u64 != ARENA_BYTES / PAGE_BYTES || !has_room {
                return generated::PLAIN;
            }
            FIRST_ARENA + self.arenas.insert_full(pages).0 as u64
        })
    }

    /// Frame pointers, where nothing better can be had.
    pub fn page(&mut self, number: u64, file: Option<(Id<File>, &File)>, page: u64) -> Vec<Rule> {
        let Some((id, file)) = file else {
            // Arenas that are next to each other make one region.
            let pages = &self.arenas[(number - FIRST_ARENA) as usize];
            return pages[page as usize % pages.len()].clone();
        };
        let answer =
            self.ask(id, file, &Question::Page { key: id.index(), stamp: file.stamp, page });
        answer.pages().next().unwrap_or_else(|| vec![Rule::plain(base::GUESS)])
    }

    pub fn interpreter(&mut self, region: &Region, file: &File) -> Option<Interpreter> {
        let id = region.file?;
        if self.interpreters.len() >= MAX_KNOWN {
            self.interpreters.clear();
        }
        if !self.interpreters.contains_key(&id) {
            let found = self.ask(id, file, &Question::Interpreter).interpreter;
            self.interpreters.insert(id, found);
        }
        self.interpreters[&id]?.within(region)
    }

    fn ask(&mut self, id: Id<File>, file: &File, question: &Question) -> Answer {
        let Some(located) = file.locate().ok().filter(|_| !self.hopeless.contains(&id)) else {
            return Answer::default();
        };
        self.worker.ask(question, &[located.as_fd()]).unwrap_or_else(|| {
            self.hopeless.insert(id);
            Answer::default()
        })
    }
}
