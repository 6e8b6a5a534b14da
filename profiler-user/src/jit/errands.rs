//! Decides when to read a process's files, ask it for names or fetch its code, and has that done.

use std::time::Duration;

use bpfprof_profile::{Attached, Listing, Overhead, Unnamed};
use rustc_hash::FxHashMap;

use super::attach::{Outcome, dotnet, jvm};
use super::files::opener;
use super::home::Home;
use super::process::{DUMP, Found, Number, Process};
use super::reading::Writer;
use super::worker::{Answer, Question, SUBCOMMAND};
use crate::capture::now;
use crate::os::limits;
use crate::process::Runtime;
use crate::target::procfs;
use crate::worker::Background;

const TIME_FOR_THE_WORKER: Duration = Duration::from_secs(5);
const MILLISECOND: u64 = 1_000_000;
const READ_AT_MOST_EVERY: u64 = 50 * MILLISECOND;
/// The wait before a JVM is asked again doubles, from this up to 32 times as long. Not so if its
/// code is wanted, which can be read only once it is listed and while the JVM runs.
const FIRST_ASKING_GAP: u64 = 500 * MILLISECOND;
/// .NET's channel opens as it starts, or never.
const MAX_DOTNET_TRIES: u32 = 3;
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_KEPT_BYTES: u64 = 32 << 20;
/// For the names of all processes together, unless that is over an eighth of all memory.
const MAX_NAME_BYTES: usize = 512 << 20;

enum Errand {
    Read { at: u64 },
    Fetch(Vec<(Found, Listing)>),
}

pub struct Errands {
    reader: Background<(Number, Errand), Result<Answer, Unnamed>>,
    /// A runtime that is slow to answer must not hold up the reading of the others' files.
    asker: Background<Number, Outcome>,
    pub attached: Vec<Attached>,
    kept_bytes: u64,
    doublings: u32,
}

fn writer(home: &Home, process: &Process) -> Writer {
    let has_ended = process.ended.is_some() || procfs::has_ended(process.pid);
    Writer { started: home.identity.started(), has_ended }
}

impl Errands {
    pub fn new(keep_code: bool) -> Self {
        Self {
            reader: Background::new(SUBCOMMAND, TIME_FOR_THE_WORKER),
            asker: Background::new(SUBCOMMAND, TIME_FOR_THE_WORKER),
            attached: Vec::new(),
            kept_bytes: 0,
            doublings: if keep_code { 0 } else { 5 },
        }
    }

    pub fn are_done(&self) -> bool {
        self.reader.is_idle() && self.asker.is_idle()
    }

    /// Reads the files unless that was done after `until`.
    pub fn read(&mut self, number: Number, process: &mut Process, until: u64, is_urgent: bool) {
        let at = now();
        let is_due = is_urgent || at > process.read_until + READ_AT_MOST_EVERY;
        let has_news = process.read_until < until && is_due || process.asking.has_news;
        let is_resting =
            process.failure.as_ref().is_some_and(|it| at < it.retry_at + READ_AT_MOST_EVERY);
        if process.is_reading || !has_news || is_resting {
            return;
        }
        let Some(home) = process.home.clone() else { return process.read_until = at };
        let question = Question::Read {
            writer: writer(&home, process),
            cursors: process.cursors_to_read_from(),
        };
        let opener = opener(home, process.dump.clone(), false);
        self.reader.submit((number, Errand::Read { at }), move |worker| {
            Some(worker.ask(&question, &[], Some(&opener)))
        });
        process.is_reading = true;
    }

    /// Asks a runtime that has been sampled since it was last asked.
    pub fn ask(&mut self, number: Number, process: &mut Process, is_urgent: bool) {
        let (Some(home), Some((runtime, region)), None) =
            (&process.home, &process.runtime, process.ended)
        else {
            return;
        };
        let asking = &mut process.asking;
        let is_due = is_urgent
            || now() > asking.times[0] + (FIRST_ASKING_GAP << asking.count.min(self.doublings));
        if asking.is_under_way || !is_due || process.last_sample <= asking.times[0] {
            return;
        }
        let (home, asked_at) = (home.clone(), now());
        match (runtime, &asking.outcome) {
            (Runtime::Jvm, None | Some(Outcome::Done | Outcome::NotYet)) if home.has_tmp => {
                let question =
                    Question::Flags { file_offset: region.file_offset, address: region.start };
                let opener = opener(home.clone(), region.file.clone(), true);
                self.asker.submit(number, move |worker| {
                    Some(jvm::write_map(&home, || {
                        match worker.ask(&question, &[], Some(&opener)) {
                            Ok(Answer::Flags(flags)) => flags,
                            _ => None,
                        }
                    }))
                });
            }
            (Runtime::DotNet, None | Some(Outcome::NotYet)) if asking.count < MAX_DOTNET_TRIES => {
                self.asker.submit(number, move |_| Some(dotnet::set_maps(&home, true)));
            }
            _ => return,
        }
        (asking.times, asking.count, asking.is_under_way) =
            ([asked_at, asking.times[0]], asking.count + 1, true);
    }

    /// Turns off what was turned on.
    pub fn release(&mut self, number: Number, process: &Process) {
        if let (Some(home), Some(Runtime::DotNet), Some(Outcome::Done)) =
            (process.home.clone(), process.runtime(), &process.asking.outcome)
        {
            self.asker.submit(number, move |_| Some(dotnet::set_maps(&home, false)));
        }
    }

    /// Fetches the bytes of those of the process's own functions that have none yet.
    pub fn fetch(&mut self, number: Number, process: &mut Process, sampled: &[Found]) {
        let Some(home) = &process.home else { return };
        for from_dump in [true, false] {
            let (mut wanted, mut places) = (Vec::new(), Vec::new());
            for &found @ (_, table, index) in sampled.iter().filter(|it| it.0 == number) {
                let entry = process.tables[table].get(index);
                let is_in_dump = table == DUMP && entry.source != 0;
                let is_there =
                    is_in_dump || process.tables[table].find(entry.start, u64::MAX) == Some(index);
                let fits = entry.size <= MAX_FUNCTION_BYTES
                    && self.kept_bytes + entry.size <= MAX_KEPT_BYTES;
                if is_in_dump == from_dump && is_there && fits && !process.code.contains_key(&found)
                {
                    process.code.insert(found, None);
                    self.kept_bytes += entry.size;
                    places.push((if from_dump { entry.source } else { entry.start }, entry.size));
                    wanted.push((
                        found,
                        Listing {
                            address: entry.start,
                            full_name: entry.name.clone(),
                            code: Vec::new(),
                        },
                    ));
                }
            }
            if !wanted.is_empty() {
                let question = Question::Code { writer: writer(home, process), from_dump, places };
                let opener = opener(home.clone(), process.dump.clone(), !from_dump);
                self.reader.submit((number, Errand::Fetch(wanted)), move |worker| {
                    Some(worker.ask(&question, &[], Some(&opener)))
                });
            }
        }
    }

    pub fn take_answers(&mut self, processes: &mut FxHashMap<Number, Process>) {
        for (number, outcome) in self.asker.ready() {
            if let Some(process) = processes.get_mut(&number) {
                self.take_outcome(process, outcome.unwrap_or(Outcome::NotYet));
            }
        }
        let answers = self.reader.ready();
        let tables = || processes.values().flat_map(|process| &process.tables);
        let most = || MAX_NAME_BYTES.min(limits::memory_bytes() as usize / 8);
        let has_room =
            answers.is_empty() || tables().map(|table| table.bytes).sum::<usize>() < most();
        for ((number, errand), answer) in answers {
            let Some(process) = processes.get_mut(&number) else { continue };
            match (errand, answer.unwrap_or(Err(Unnamed::ProcessLimit))) {
                (Errand::Read { at }, answer) => {
                    let batches = answer.and_then(|answer| match answer {
                        Answer::Read(batches) => Ok(batches),
                        _ => Err(Unnamed::FileUnreadable),
                    });
                    process.is_reading = false;
                    process.take_in(batches, [at, now()], has_room);
                }
                (Errand::Fetch(wanted), Ok(Answer::Code(all))) => {
                    for ((found, listing), code) in wanted.into_iter().zip(all) {
                        process.code.insert(found, code.map(|code| Listing { code, ..listing }));
                    }
                }
                (Errand::Fetch(_), _) => {}
            }
        }
    }

    fn take_outcome(&mut self, process: &mut Process, outcome: Outcome) {
        log::debug!("asked pid {} for its names: {outcome:?}", process.pid);
        let runtime = process.runtime().map_or("", Runtime::name).to_owned();
        let attached = Attached { pid: process.pid, runtime };
        if outcome == Outcome::Done && !self.attached.contains(&attached) {
            self.attached.push(attached);
        }
        let asking = &mut process.asking;
        (asking.is_under_way, asking.has_news) = (false, outcome == Outcome::Done);
        asking.outcome = Some(outcome);
    }

    pub fn cost(self) -> Overhead {
        self.reader.finish() + self.asker.finish()
    }
}
