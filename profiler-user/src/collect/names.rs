//! The names of the files' sampled offsets, which are asked for once and serve every interval.

use rustc_hash::FxHashMap;

use crate::process::{File, Files};
use crate::profile::{Function, Id, Interner, Line, Module, Unnamed};
use crate::symbols::{Job, Namer, Reply, Subject};
use crate::worker::Stopping;

/// This many offsets are worth a question of their own.
const MANY: usize = 200;

#[derive(Default)]
pub struct OfFile {
    pub module: Module,
    pub functions: Interner<Function>,
    pub lines: FxHashMap<u64, Vec<Line>>,
    /// Whether its debug info was past the budget.
    pub over_budget: bool,
}

pub struct Names {
    pub files: FxHashMap<Id<File>, OfFile>,
    unsent: FxHashMap<Id<File>, Vec<u64>>,
    namer: Option<Namer>,
    /// Jobs are answered in their order.
    pub sent: usize,
    pub answered: usize,
}

impl Names {
    pub fn new(namer: Namer) -> Self {
        let (files, unsent) = Default::default();
        Self { files, unsent, namer: Some(namer), sent: 0, answered: 0 }
    }

    pub fn want(&mut self, file: Id<File>, offset: u64) {
        self.files.entry(file).or_default().lines.entry(offset).or_insert_with(|| {
            self.unsent.entry(file).or_default().push(offset);
            Vec::new()
        });
    }

    pub fn are_many_unsent(&self) -> bool {
        self.unsent.values().any(|offsets| offsets.len() >= MANY)
    }

    /// Naming as we go leaves little for the end, and reads a file before it can be rewritten.
    pub fn send(&mut self, files: &Files) {
        let Some(namer) = &self.namer else { return };
        for (id, file_offsets) in self.unsent.drain() {
            namer.submit(Job {
                key: id.index(),
                subject: Subject::Mapped(files.get(id).clone()),
                file_offsets,
            });
            self.sent += 1;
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
            (self.files.get_mut(&Id::at(job.key)), &job.subject)
        else {
            return;
        };
        let module = &mut known.module;
        module.path = file.path.to_string_lossy().into_owned();
        let answer = match reply {
            Ok(answer) => answer,
            Err(reason) => return module.unnamed = reason,
        };
        (module.build_id, module.segments) = (answer.build_id, answer.segments);
        if module.unnamed == Unnamed::NoSymbols && !answer.is_stripped {
            module.unnamed = Unnamed::BetweenSymbols;
        }
        known.over_budget |= answer.over_budget;
        for (offset, frames) in job.file_offsets.into_iter().zip(answer.frames) {
            let lines = frames.into_iter().map(|frame| frame.into_line(&mut known.functions));
            known.lines.insert(offset, lines.collect());
        }
    }
}
