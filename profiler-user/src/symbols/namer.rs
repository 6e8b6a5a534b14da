//! Has addresses named in the background, by a worker process that may crash or stall.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::debuginfod::Debuginfod;
use super::protocol::{Question, Reply};
use super::worker::SUBCOMMAND;
use crate::process::File;
use crate::profile::{Module, Unnamed};
use crate::worker::{Queue, Stopping, Worker};

const TIME_FOR_ONE_FILE: Duration = Duration::from_secs(20);
/// After the end of sampling, for all files together. In the second half, debug info is left unread.
const TIME_TO_FINISH: Duration = Duration::from_secs(180);

/// Past this many files, what is known of the oldest is forgotten.
const MAX_HISTORY: usize = 8192;

pub struct Job {
    /// The same for each job about one subject.
    pub key: usize,
    pub subject: Subject,
    pub file_offsets: Vec<u64>,
}

pub enum Subject {
    Mapped(Arc<File>),
    /// A file of a stored profile, to be found by its build id.
    Stored(Module),
}

pub struct Namer {
    queue: Queue<Job, (Job, Reply)>,
    deadline: Arc<OnceLock<Instant>>,
}

impl Namer {
    pub fn start(debug_dirs: &[PathBuf], wants_lines: bool) -> Self {
        let deadline = Arc::<OnceLock<Instant>>::default();
        let debuginfod = Debuginfod::from_environment();
        let folders = debug_dirs
            .iter()
            .map(PathBuf::as_path)
            .chain(debuginfod.as_ref().map(Debuginfod::cache));
        let debug_dirs = folders.map(|folder| folder.as_os_str().as_bytes().to_vec()).collect();
        let supervisor = Supervisor {
            deadline: deadline.clone(),
            debug_dirs,
            debuginfod,
            wants_lines,
            worker: Worker::new(SUBCOMMAND, TIME_FOR_ONE_FILE),
            history: FxHashMap::default(),
        };
        let ask = |supervisor: &mut Supervisor, job| {
            let reply = supervisor.ask(&job);
            Some((job, reply))
        };
        Self { queue: Queue::start(supervisor, ask, |it| it.worker.finish()), deadline }
    }

    pub fn submit(&self, job: Job) {
        self.queue.submit(job);
    }

    pub fn ready(&self) -> Vec<(Job, Reply)> {
        self.queue.ready()
    }

    /// Waits for the remaining replies.
    pub fn finish(self) -> (Vec<(Job, Reply)>, Stopping) {
        let _ = self.deadline.set(Instant::now() + TIME_TO_FINISH);
        self.queue.finish()
    }
}

struct Supervisor {
    worker: Worker,
    debug_dirs: Vec<Vec<u8>>,
    debuginfod: Option<Debuginfod>,
    wants_lines: bool,
    /// By key: how often a file has crashed or stalled a new worker, and its build id.
    history: FxHashMap<usize, (u32, String)>,
    deadline: Arc<OnceLock<Instant>>,
}

impl Supervisor {
    fn ask(&mut self, job: &Job) -> Reply {
        if self.history.len() >= MAX_HISTORY {
            self.history.retain(|key, _| key + MAX_HISTORY / 2 > job.key);
        }
        let mut question = Question {
            key: job.key,
            build_id: self.history.entry(job.key).or_default().1.clone(),
            debug_dirs: self.debug_dirs.clone(),
            file_offsets: job.file_offsets.clone(),
            symbols_suffice: !self.wants_lines,
            ..Question::default()
        };
        let located;
        let mut fds = Vec::new();
        match &job.subject {
            Subject::Mapped(file) => {
                located = file.locate()?;
                fds.push(located.as_fd());
                fds.extend(file.root.as_ref().map(|root| root.0.as_fd()));
                (question.path, question.stamp) =
                    (file.path.as_os_str().as_bytes().into(), file.stamp);
            }
            Subject::Stored(module) => {
                question.path = module.path.clone().into();
                (question.build_id, question.segments) =
                    (module.build_id.clone(), module.segments.clone());
            }
        }
        loop {
            let answer = self.insist(&mut question, &fds)?;
            self.history.entry(job.key).or_default().1.clone_from(&answer.build_id);
            let name = String::from_utf8_lossy(&question.path);
            let fetch =
                |client: &mut Debuginfod| answer.wanted.iter().any(|id| client.fetch(id, &name));
            // A debug file may in turn want its supplement. No build id is fetched twice.
            question.afresh = self.debuginfod.as_mut().is_some_and(fetch);
            if !question.afresh {
                return Ok(answer);
            }
        }
    }

    /// After one failure a file is asked for its names only, and after two not at all.
    fn insist(&mut self, question: &mut Question, fds: &[BorrowedFd]) -> Reply {
        loop {
            let failures = self.history[&question.key].0;
            let time_left =
                self.deadline.get().map(|at| at.saturating_duration_since(Instant::now()));
            if failures >= 2 || time_left == Some(Duration::ZERO) {
                return Err(Unnamed::FileUnreadable);
            }
            question.names_only =
                failures > 0 || time_left.is_some_and(|left| left < TIME_TO_FINISH / 2);
            match self.worker.ask(question, fds) {
                Some(reply) => return reply,
                None => self.history.entry(question.key).or_default().0 += 1,
            }
        }
    }
}
