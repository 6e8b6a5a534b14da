//! The names of the files' sampled offsets, which are asked for once and serve every interval.

use std::sync::Arc;

use bpfprof_profile::{Function, Interner, Line, Module, Unnamed};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::process::{File, FileId};
use crate::symbols::{Job, Namer, Reply, Subject};
use crate::worker::Stopping;

/// This many offsets are worth a question of their own.
const MANY: usize = 200;

#[derive(Default)]
pub struct OfFile {
    pub module: Module,
    pub functions: Interner<Function>,
    /// Whether its debug info was past the budget.
    pub over_budget: bool,
    /// In the order in which they are asked for, and answered.
    offsets: IndexSet<u64, FxBuildHasher>,
    asked: usize,
    /// Those of all answered offsets, and where each offset's end.
    lines: Vec<Line>,
    ends: Vec<u32>,
}

impl OfFile {
    /// `number` is from [`Names::want`]. `None` until the answer has come.
    pub fn lines(&self, number: usize) -> Option<&[Line]> {
        let end = *self.ends.get(number)?;
        Some(&self.lines[self.ends[..number].last().map_or(0, |it| *it as usize)..end as usize])
    }
}

pub struct Names {
    pub files: FxHashMap<FileId, OfFile>,
    /// The files that have offsets which have not been asked for.
    unsent: Vec<Arc<File>>,
    /// Those of `files` that are no longer held, and so get no more offsets.
    released: Vec<FileId>,
    namer: Option<Namer>,
    /// Jobs are answered in their order.
    pub sent: usize,
    pub answered: usize,
}

impl Names {
    pub fn new(namer: Namer) -> Self {
        let (files, unsent, released) = Default::default();
        Self { files, unsent, released, namer: Some(namer), sent: 0, answered: 0 }
    }

    /// Returns the offset's number within its file.
    pub fn want(&mut self, file: &Arc<File>, offset: u64) -> usize {
        let known = self.files.entry(file.id).or_default();
        let (number, is_new) = known.offsets.insert_full(offset);
        self.unsent.extend((is_new && number == known.asked).then(|| file.clone()));
        number
    }

    pub fn unsent_files(&self) -> impl Iterator<Item = FileId> {
        self.unsent.iter().map(|file| file.id)
    }

    pub fn are_many_unsent(&self) -> bool {
        let mut files = self.unsent.iter().filter_map(|file| self.files.get(&file.id));
        files.any(|file| file.offsets.len() - file.asked >= MANY)
    }

    /// Naming as we go leaves little for the end, and reads a file before it can be rewritten.
    pub fn send(&mut self) {
        let Some(namer) = &self.namer else { return };
        for mapped in self.unsent.drain(..) {
            let Some(file) = self.files.get_mut(&mapped.id) else { continue };
            let first = std::mem::replace(&mut file.asked, file.offsets.len());
            let file_offsets = file.offsets[first..].iter().copied().collect();
            namer.submit(Job { key: mapped.id.0, subject: Subject::Mapped(mapped), file_offsets });
            self.sent += 1;
        }
    }

    /// Has the worker close files that are no longer held. Their names stay.
    pub fn forget(&mut self, files: &[FileId]) {
        let named = Vec::from_iter(files.iter().copied().filter(|id| self.files.contains_key(id)));
        if let Some(namer) = self.namer.as_ref().filter(|_| !named.is_empty()) {
            namer.forget(named.iter().map(|id| id.0).collect());
        }
        self.released.extend(named);
    }

    /// Drops the names of the files that are no longer held, unless they are `needed`.
    pub fn sweep(&mut self, needed: impl Fn(FileId) -> bool) {
        for file in self.released.extract_if(.., |file| !needed(*file)) {
            self.files.remove(&file);
        }
    }

    pub fn receive(&mut self) {
        self.namer
            .iter()
            .flat_map(Namer::ready)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|it| self.take_in(it));
    }

    /// Waits for the last names.
    pub fn finish(&mut self) -> Stopping {
        let (replies, worker) = self.namer.take().map(Namer::finish).unwrap_or_default();
        replies.into_iter().for_each(|reply| self.take_in(reply));
        self.answered = self.sent;
        worker
    }

    fn take_in(&mut self, (job, reply): (Job, Reply)) {
        self.answered += 1;
        let (Some(known), Subject::Mapped(file)) =
            (self.files.get_mut(&FileId(job.key)), &job.subject)
        else {
            return;
        };
        known.module.path = file.path.to_string_lossy().into_owned();
        known.take_in(job.file_offsets.len(), reply);
    }
}

impl OfFile {
    /// The reply about the next `count` offsets.
    fn take_in(&mut self, count: usize, reply: Reply) {
        let module = &mut self.module;
        let mut frames = match reply {
            Ok(answer) => {
                (module.build_id, module.segments) = (answer.build_id, answer.segments);
                if module.unnamed == Unnamed::NoSymbols && !answer.is_stripped {
                    module.unnamed = Unnamed::BetweenSymbols;
                }
                self.over_budget |= answer.over_budget;
                answer.frames.into_iter()
            }
            Err(reason) => {
                module.unnamed = reason;
                Vec::new().into_iter()
            }
        };
        for _ in 0..count {
            let of_one = frames.next().unwrap_or_default();
            self.lines.extend(of_one.into_iter().map(|it| it.into_line(&mut self.functions)));
            self.ends.push(self.lines.len() as u32);
        }
    }
}
