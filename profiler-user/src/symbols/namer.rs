//! Has addresses named in the background, by a worker process that may crash or stall.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bpfprof_binary::symbols::Description;
use bpfprof_profile::{Module, Unnamed};
use rustc_hash::FxHashMap;

use super::debuginfod::Debuginfod;
use super::files::{Candidates, Folders};
use super::protocol::{Question, Reply, Request};
use super::worker::SUBCOMMAND;
use crate::os::limits::Limit;
use crate::os::{limits, signals, threads};
use crate::process::File;
use crate::worker::{Opener, Queue, Stopping, Worker};

const TIME_FOR_ONE_FILE: Duration = Duration::from_secs(20);
/// After the end of sampling, for all files together. In the second half, debug info is left unread.
const TIME_TO_FINISH: Duration = Duration::from_secs(180);

pub struct Job {
    /// The same for each job about one subject.
    pub key: u64,
    pub subject: Subject,
    pub file_offsets: Vec<u64>,
}

pub enum Subject {
    Mapped(Arc<File>),
    /// A file of a stored profile, to be found by its build id.
    Stored(Module),
}

enum Order {
    Name(Job),
    Forget(Vec<u64>),
}

pub struct Namer {
    queue: Queue<Order, (Job, Reply)>,
    deadline: Arc<OnceLock<Instant>>,
}

impl Namer {
    pub fn start(debug_dirs: &[PathBuf], wants_lines: bool) -> Result<Self, Limit> {
        let deadline = Arc::<OnceLock<Instant>>::default();
        let debuginfod = Debuginfod::from_environment();
        let cache = debuginfod.as_ref().map(|client| client.cache().to_owned());
        let supervisor = Supervisor {
            deadline: deadline.clone(),
            folders: Folders::new(debug_dirs.iter().cloned().chain(cache)),
            debuginfod,
            wants_lines,
            worker: Worker::new(SUBCOMMAND, TIME_FOR_ONE_FILE),
            history: FxHashMap::default(),
        };
        let serve = |supervisor: &mut Supervisor, order| match order {
            Order::Name(job) => {
                let reply = threads::survive_panic(|| supervisor.ask(&job));
                let reply =
                    reply.unwrap_or(Err(Unnamed::Interrupted)).map_err(|reason| match reason {
                        Unnamed::FileUnreadable if limits::is_memory_tight() => {
                            Unnamed::MemoryLimit
                        }
                        _ => reason,
                    });
                Some((job, reply))
            }
            Order::Forget(keys) => {
                supervisor.forget(keys);
                None
            }
        };
        let queue = Queue::start("symbols", supervisor, serve, |it| it.worker.finish())?;
        Ok(Self { queue, deadline })
    }

    pub fn submit(&self, job: Job) {
        self.queue.submit(Order::Name(job));
    }

    /// There will be no more jobs with these keys.
    pub fn forget(&self, keys: Vec<u64>) {
        self.queue.submit(Order::Forget(keys));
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
    folders: Arc<Folders>,
    debuginfod: Option<Debuginfod>,
    wants_lines: bool,
    /// By key: how often a file has crashed or stalled a new worker, and its build id.
    history: FxHashMap<u64, (u32, String)>,
    deadline: Arc<OnceLock<Instant>>,
}

impl Supervisor {
    fn forget(&mut self, keys: Vec<u64>) {
        for key in &keys {
            self.history.remove(key);
        }
        let _: Option<Reply> = self.worker.tell(&Request::Forget(keys));
    }

    fn ask(&mut self, job: &Job) -> Reply {
        let mut candidates = Candidates { binary: None, root: None, folders: self.folders.clone() };
        let binary = Description {
            build_id: self.history.entry(job.key).or_default().1.clone(),
            folders: self.folders.count(),
            symbols_suffice: !self.wants_lines,
            ..Description::default()
        };
        let file_offsets = job.file_offsets.clone();
        let mut question = Question { key: job.key, binary, file_offsets, ..Question::default() };
        let located;
        let mut fds = Vec::new();
        match &job.subject {
            Subject::Mapped(file) => {
                located = file.locate()?;
                fds.push(located.as_fd());
                (candidates.binary, candidates.root) = (Some(file.clone()), file.root.clone());
                (question.binary.path, question.stamp) =
                    (file.path.as_os_str().as_bytes().into(), file.stamp);
            }
            Subject::Stored(module) => {
                question.binary.path = module.path.clone().into();
                (question.binary.build_id, question.binary.segments) =
                    (module.build_id.clone(), module.segments.clone());
            }
        }
        let opener = Opener::new(move |wanted| candidates.open(wanted));
        loop {
            let answer = self.insist(&mut question, &fds, &opener)?;
            self.history.entry(job.key).or_default().1.clone_from(&answer.build_id);
            let name = String::from_utf8_lossy(&question.binary.path);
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
    fn insist(&mut self, question: &mut Question, fds: &[BorrowedFd], opener: &Opener) -> Reply {
        loop {
            let failures = self.history[&question.key].0;
            let time_left =
                self.deadline.get().map(|at| at.saturating_duration_since(Instant::now()));
            if failures >= 2 || time_left == Some(Duration::ZERO) {
                return Err(Unnamed::FileUnreadable);
            }
            question.binary.names_only = failures > 0
                || time_left.is_some_and(|left| left < TIME_TO_FINISH / 2)
                || signals::is_hurried();
            match self.worker.ask(&Request::Name(question.clone()), fds, Some(opener)) {
                Ok(reply) => return reply,
                Err(Unnamed::FileUnreadable) => {
                    self.history.entry(question.key).or_default().0 += 1
                }
                // Without its DWARF, there may still be time for it.
                Err(Unnamed::Interrupted) if !question.binary.names_only => {}
                Err(reason) => return Err(reason),
            }
        }
    }
}
