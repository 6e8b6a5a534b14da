//! Decides when to read a process's files, ask it for names or fetch its code, and has that done.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::attach::Outcome;
use super::process::{DUMP, Found, Number, Process};
use super::worker::{Answer, Question, SUBCOMMAND};
use crate::capture::now;
use crate::process::{Files, Runtime};
use crate::profile::{Attached, Listing, Overhead};
use crate::worker::Background;

const MILLISECOND: u64 = 1_000_000;
const READ_AT_MOST_EVERY: u64 = 50 * MILLISECOND;
/// The wait before a JVM is asked again doubles, from this up to 32 times as long. Not so if its
/// code is wanted, which can be read only once it is listed and while the JVM runs.
const FIRST_ASKING_GAP: u64 = 500 * MILLISECOND;
/// .NET's channel opens as it starts, or never.
const MAX_DOTNET_TRIES: u32 = 3;
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_KEPT_BYTES: u64 = 32 << 20;
/// For the names of all processes together.
const MAX_NAME_BYTES: usize = 512 << 20;

enum Errand {
    Read { at: u64 },
    Fetch(Vec<(Found, Listing)>),
    Ask,
}

type Runner = Background<(Number, Errand), Question, Option<Answer>>;

pub struct Errands {
    /// A runtime that is slow to answer must not hold up the reading of the others' files.
    reader: Runner,
    asker: Runner,
    pub attached: Vec<Attached>,
    kept_bytes: u64,
    doublings: u32,
}

fn copies<'a>(fds: impl IntoIterator<Item = &'a OwnedFd>) -> Vec<OwnedFd> {
    fds.into_iter().filter_map(|fd| fd.try_clone().ok()).collect()
}

impl Errands {
    pub fn new(keep_code: bool) -> Self {
        let runner = |seconds| Background::new(SUBCOMMAND, Duration::from_secs(seconds));
        Self {
            reader: runner(5),
            asker: runner(15),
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
        if process.is_reading || !(process.read_until < until && is_due || process.asking.has_news)
        {
            return;
        }
        let Some(home) = process.home.clone() else { return process.read_until = at };
        let dump = process.dump.as_ref().and_then(|file| file.locate().ok());
        let question =
            Question::Read { owner: home.identity, cursors: process.cursors_to_read_from() };
        self.reader.ask(
            (number, Errand::Read { at }),
            question,
            copies([&home.tmp].into_iter().chain(&dump)),
        );
        process.is_reading = true;
    }

    /// Asks a runtime that has been sampled since it was last asked.
    pub fn ask(&mut self, number: Number, process: &mut Process, files: &Files, is_urgent: bool) {
        let (Some(home), Some((runtime, region)), None) =
            (&process.home, process.runtime, process.ended)
        else {
            return;
        };
        let (asking, owner) = (&mut process.asking, home.identity);
        let is_due = is_urgent
            || now() > asking.times[0] + (FIRST_ASKING_GAP << asking.count.min(self.doublings));
        if asking.is_under_way || !is_due || process.last_sample <= asking.times[0] {
            return;
        }
        let (question, fds) = match (runtime, &asking.outcome) {
            (Runtime::Jvm, None | Some(Outcome::Done | Outcome::NotYet)) if home.has_tmp => {
                let library = region.file.and_then(|id| files.get(id).locate().ok());
                let question =
                    Question::Jvm { owner, file_offset: region.file_offset, address: region.start };
                (question, copies([&home.tmp].into_iter().chain(&library)))
            }
            (Runtime::DotNet, None | Some(Outcome::NotYet)) if asking.count < MAX_DOTNET_TRIES => {
                (Question::DotNet { owner, on: true }, copies([&home.root.0]))
            }
            _ => return,
        };
        (asking.times, asking.count, asking.is_under_way) =
            ([now(), asking.times[0]], asking.count + 1, true);
        self.asker.ask((number, Errand::Ask), question, fds);
    }

    /// Turns off what was turned on.
    pub fn release(&mut self, number: Number, process: &Process) {
        if let (Some(home), Some(Runtime::DotNet), Some(Outcome::Done)) =
            (&process.home, process.runtime(), &process.asking.outcome)
        {
            let question = Question::DotNet { owner: home.identity, on: false };
            self.asker.ask((number, Errand::Ask), question, copies([&home.root.0]));
        }
    }

    /// Fetches the bytes of those of the process's own functions that have none yet.
    pub fn fetch(&mut self, number: Number, process: &mut Process, sampled: &[Found]) {
        let Some(home) = &process.home else { return };
        let dump = process.dump.as_ref().and_then(|file| file.locate().ok());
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
                let fds = copies([&home.tmp].into_iter().chain(&dump));
                self.reader.ask(
                    (number, Errand::Fetch(wanted)),
                    Question::Code { owner: home.identity, from_dump, places },
                    fds,
                );
            }
        }
    }

    pub fn take_answers(&mut self, processes: &mut FxHashMap<Number, Process>) {
        let answers = Vec::from_iter(self.reader.ready().into_iter().chain(self.asker.ready()));
        let tables = || processes.values().flat_map(|process| &process.tables);
        let has_room =
            answers.is_empty() || tables().map(|table| table.bytes).sum::<usize>() < MAX_NAME_BYTES;
        for ((number, errand), answer) in answers {
            let Some(process) = processes.get_mut(&number) else { continue };
            match (errand, answer.flatten()) {
                (Errand::Read { at }, Some(Answer::Read(batches))) => {
                    process.is_reading = false;
                    process.take_in(*batches, at, has_room);
                }
                // Its files stall the worker, so they are left alone.
                (Errand::Read { .. }, _) => {
                    (process.is_reading, process.read_until) = (false, u64::MAX / 2)
                }
                (Errand::Fetch(wanted), Some(Answer::Code(all))) => {
                    for ((found, listing), code) in wanted.into_iter().zip(all) {
                        process.code.insert(found, code.map(|code| Listing { code, ..listing }));
                    }
                }
                (Errand::Fetch(_), _) => {}
                (Errand::Ask, answer) => {
                    let outcome =
                        if let Some(Answer::Asked(it)) = answer { it } else { Outcome::NotYet };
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
            }
        }
    }

    pub fn cost(self) -> Overhead {
        self.reader.finish() + self.asker.finish()
    }
}
