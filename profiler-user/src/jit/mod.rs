//! Names for the code that JIT compilers make, from perf maps and jitdump files. Those are read
//! only in a worker process. Imports `symbols` and above.

mod attach;
mod dump;
mod entry;
mod environment;
mod errands;
mod files;
mod home;
mod lost;
mod names;
mod perf_map;
mod process;
mod reading;
pub mod stored;
mod table;
#[cfg(test)]
mod tests;
pub mod worker;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

pub use attach::Attach;
pub use environment::environment;
pub use home::Home;
pub use process::Number;

use bpfprof_profile::{Attached, Function, Id, Location, Module, Overhead};

use crate::capture::now;
use crate::os::signals;
use crate::process::{AddressSpace, Change, Files};
use entry::Entry;
use errands::Errands;
use process::{Found, Process, Site};

/// A process's last samples may take this long to come back from being walked.
const LINGER_NANOSECONDS: u64 = 2_000_000_000;
/// A process that has ended is given up after this many failed readings.
const LAST_TRIES: u32 = 3;

#[derive(Clone, Copy)]
pub struct Settings {
    /// Whether sampled JVM and .NET processes may be asked for names.
    pub may_ask: bool,
    pub keep_code: bool,
}

/// One process's sampled addresses, with the functions that they turned out to be in.
pub struct Named {
    pub module: Module,
    pub locations: Vec<(Id<Location>, Option<Function>)>,
}

pub struct Jit {
    settings: Settings,
    processes: FxHashMap<Number, Process>,
    /// By pid.
    current: FxHashMap<u32, Number>,
    last_number: Number,
    errands: Errands,
}

impl Jit {
    pub fn new(settings: Settings) -> Self {
        let (processes, current, last_number) = Default::default();
        Self {
            settings,
            processes,
            current,
            last_number,
            errands: Errands::new(settings.keep_code),
        }
    }

    /// `None` for a process that has no generated code.
    pub fn number_of(&self, pid: u32) -> Option<Number> {
        self.current.get(&pid).copied()
    }

    /// The process has mapped memory that code can be written to.
    pub fn enter(&mut self, time: u64, home: Arc<Home>) {
        let pid = home.identity.pid;
        let known = self.number_of(pid).and_then(|number| self.processes.get_mut(&number));
        match known.filter(|it| {
            it.home.as_ref().is_none_or(|old| old.identity.is_same_process(&home.identity))
        }) {
            Some(process) => process.home = Some(home),
            None => {
                self.replace(time, pid, Some(Process { home: Some(home), ..Process::default() }))
            }
        }
    }

    pub fn apply(&mut self, time: u64, change: &Change) {
        match *change {
            Change::Exec { pid } | Change::Gone { pid } => self.replace(time, pid, None),
            Change::Fork { pid, parent } => {
                let child = |parent| Process { parent: Some((parent, time)), ..Process::default() };
                self.replace(time, pid, self.number_of(parent).map(child));
            }
            _ => {}
        }
    }

    fn replace(&mut self, time: u64, pid: u32, new: Option<Process>) {
        if let Some(old) = self.current.remove(&pid).and_then(|it| self.processes.get_mut(&it)) {
            old.ended = Some(time);
        }
        if let Some(new) = new {
            self.last_number += 1;
            self.current.insert(pid, self.last_number);
            self.processes.insert(self.last_number, Process { pid, ..new });
        }
    }

    /// Notes a sample in generated code. Its addresses should wait until [`Self::has_read`].
    pub fn expect(&mut self, number: Number, time: u64, space: &AddressSpace, files: &mut Files) {
        let mut next = Some(number);
        while let Some(process) = next.and_then(|number| self.processes.get_mut(&number)) {
            if next == Some(number) && process.last_sample <= process.read_until {
                if process.home.is_none() && process.ended.is_none() {
                    process.home = Home::open(process.pid, files).map(Arc::new);
                }
                process.look_at(space);
            }
            process.last_sample = process.last_sample.max(time);
            next = process.parent.map(|(parent, _)| parent);
        }
    }

    pub fn has_read(&self, number: Number, time: u64) -> bool {
        self.processes
            .get(&number)
            .is_none_or(|process| process.read_until >= time || process.failure.is_some())
    }

    fn find(&self, mut number: Number, address: u64, mut time: u64) -> Option<Found> {
        loop {
            let process = self.processes.get(&number)?;
            let mut tables = process.tables.iter().enumerate();
            if let Some(found) =
                tables.find_map(|(which, it)| Some((number, which, it.find(address, time)?)))
            {
                return Some(found);
            }
            (number, time) = process.parent?;
        }
    }

    fn entry(&self, (number, table, index): Found) -> &Entry {
        self.processes[&number].tables[table].get(index)
    }

    /// The location of an address at a time. `new` makes one.
    pub fn location(
        &mut self,
        number: Number,
        address: u64,
        time: u64,
        new: impl FnOnce() -> Id<Location>,
    ) -> Option<Id<Location>> {
        let (found, process) = (self.find(number, address, time), self.processes.get_mut(&number)?);
        let site = process.sites.entry((address, found, process.read_until >= time));
        let site = site.or_insert_with(|| Site { location: new(), times: [time; 2] });
        site.times = [site.times[0].min(time), site.times[1].max(time)];
        Some(site.location)
    }

    /// What a site is now known to have been. A runtime may say late that an address was reused,
    /// and then the samples from before and after can no longer be told apart.
    fn settle(&self, number: Number, address: u64, site: &Site) -> Option<Found> {
        // What has not been read may say that the address was reused.
        if self.processes.get(&number)?.read_until < site.times[1] {
            return None;
        }
        let [first, last] = site.times.map(|time| self.find(number, address, time));
        (self.entry(first?).name == self.entry(last?).name).then_some(last?)
    }

    /// Takes in the workers' answers, and gives them what has to be done. With `until`, that is all
    /// that the samples up to then need, at once. Returns whether nothing is under way.
    pub fn work(&mut self, until: Option<u64>) -> bool {
        self.errands.take_answers(&mut self.processes);
        for (&number, process) in self.processes.iter_mut().filter(|it| it.1.last_sample > 0) {
            if self.settings.may_ask {
                self.errands.ask(
                    number,
                    process,
                    until.is_some_and(|it| process.asking.times[0] < it),
                );
            }
            // What a runtime keeps in a buffer comes out at its end.
            let wanted = process.last_sample.max(until.or(process.ended).unwrap_or(0));
            self.errands.read(number, process, wanted, until.is_some());
        }
        self.errands.are_done()
    }

    pub fn fetch_code(&mut self) {
        let numbers = self.processes.keys().copied().filter(|_| self.settings.keep_code);
        for number in Vec::from_iter(numbers) {
            let sites = self.processes[&number].sites.iter();
            let sampled =
                Vec::from_iter(sites.filter_map(|(key, site)| self.settle(number, key.0, site)));
            self.processes.entry(number).and_modify(|it| self.errands.fetch(number, it, &sampled));
        }
    }

    /// Names the sites of the processes that have ended, and forgets those. With `all`, names the
    /// others' sites too.
    pub fn take_named(&mut self, all: bool) -> Vec<Named> {
        let parents =
            FxHashSet::from_iter(self.processes.values().filter_map(|it| Some(it.parent?.0)));
        let mut named = Vec::new();
        for number in Vec::from_iter(self.processes.keys().copied()) {
            let process = &self.processes[&number];
            let is_unreadable = process.failure.as_ref().is_some_and(|it| it.count >= LAST_TRIES);
            let is_read =
                |end| process.last_sample == 0 || process.read_until >= end || is_unreadable;
            let is_over = !parents.contains(&number)
                && process
                    .ended
                    .is_some_and(|end| now() > end + LINGER_NANOSECONDS && is_read(end));
            if (all || is_over) && !process.sites.is_empty() {
                named.extend(self.name(number));
            }
            if is_over {
                self.processes.remove(&number);
            }
        }
        named
    }

    fn name(&mut self, number: Number) -> Option<Named> {
        let process = self.processes.get_mut(&number)?;
        let (sites, runtime) = (std::mem::take(&mut process.sites), process.runtime());
        let module = process.module(number, self.settings.may_ask);
        let function = |found| names::function(&self.entry(found).name, runtime);
        let locations = sites
            .iter()
            .map(|(key, site)| (site.location, self.settle(number, key.0, site).map(function)));
        Some(Named { module, locations: locations.collect() })
    }

    pub fn take_attached(&mut self) -> Vec<Attached> {
        std::mem::take(&mut self.errands.attached)
    }

    /// Leaves the runtimes as they were found, and returns what the workers cost.
    pub fn finish(mut self) -> Overhead {
        self.processes.drain().for_each(|(number, it)| self.errands.release(number, &it));
        let deadline = now() + LINGER_NANOSECONDS;
        while !self.errands.are_done() && now() < deadline && !signals::is_out_of_time() {
            std::thread::sleep(std::time::Duration::from_millis(1));
            self.errands.take_answers(&mut self.processes);
        }
        self.errands.cost()
    }
}
