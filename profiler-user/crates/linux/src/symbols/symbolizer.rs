//! Symbolizes addresses in the background, in a worker process that may crash or stall.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bpfprof_binary::symbols::BinaryDescription;
use bpfprof_profile::{Module, Unnamed};
use rustc_hash::FxHashMap;

use super::debuginfod::Debuginfod;
use super::files::{Candidates, DebugFolders};
use super::protocol::{SymbolWorkerRequest, SymbolizeRequest, SymbolizeResult};
use super::worker::SUBCOMMAND;
use crate::files::HeldFile;
use crate::os::limits::Limit;
use crate::os::{limits, signals, threads};
use crate::worker::{Opener, StoppingWorker, Worker, WorkerError, WorkerThread};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// The time that all remaining jobs may take once sampling has ended. In the second half of it,
/// DWARF is skipped and only symbol tables are read.
const FINISH_TIMEOUT: Duration = Duration::from_secs(180);
/// A file that has crashed or stalled a worker this many times is not tried again.
const MAX_FAILURES: u32 = 2;

/// Offsets in one file whose frames are wanted.
pub struct SymbolizeJob {
    /// Identifies the file. It must be the same in every job about that file.
    pub key: u64,
    pub subject: SymbolSource,
    pub file_offsets: Vec<u64>,
}

/// The file that a job's offsets are in.
pub enum SymbolSource {
    /// A file that a profiled process has mapped.
    Mapped(Arc<HeldFile>),
    /// A module of a stored profile, whose debug file is looked up by build id.
    Stored(Module),
}

enum SymbolizerCommand {
    Symbolize(SymbolizeJob),
    Forget(Vec<u64>),
    EvictCold,
}

/// A queue of symbolization jobs. Results come back in the order in which the jobs were submitted.
pub struct Symbolizer {
    thread: WorkerThread<SymbolizerCommand, (SymbolizeJob, SymbolizeResult)>,
    deadline: Arc<OnceLock<Instant>>,
}

impl Symbolizer {
    /// Without `wants_lines`, DWARF is read only for files that have no symbol table.
    pub fn start(debug_dirs: &[PathBuf], wants_lines: bool) -> Result<Self, Limit> {
        let deadline = Arc::<OnceLock<Instant>>::default();
        let debuginfod = Debuginfod::from_environment();
        let cache = debuginfod.as_ref().map(|client| client.cache().to_owned());
        let supervisor = Supervisor {
            deadline: deadline.clone(),
            folders: DebugFolders::new(debug_dirs.iter().cloned().chain(cache)),
            debuginfod,
            wants_lines,
            worker: Worker::new(SUBCOMMAND, REQUEST_TIMEOUT),
            history: FxHashMap::default(),
        };
        let stop = |supervisor: Supervisor| supervisor.worker.finish();
        let thread = WorkerThread::start("symbols", supervisor, Supervisor::handle, stop)?;
        Ok(Self { thread, deadline })
    }

    pub(crate) fn submit(&self, job: SymbolizeJob) {
        self.thread.submit(SymbolizerCommand::Symbolize(job));
    }

    /// Releases what is kept for these keys. No later job may use them.
    pub(crate) fn forget(&self, keys: Vec<u64>) {
        self.thread.submit(SymbolizerCommand::Forget(keys));
    }

    /// Has the worker close the files and the compilation units that no job has needed since the last call.
    pub(crate) fn evict_cold(&self) {
        self.thread.submit(SymbolizerCommand::EvictCold);
    }

    /// Returns the jobs that have finished since the last call, without waiting.
    pub(crate) fn ready(&self) -> Vec<(SymbolizeJob, SymbolizeResult)> {
        self.thread.ready()
    }

    /// Waits for the remaining jobs.
    pub(crate) fn finish(self) -> (Vec<(SymbolizeJob, SymbolizeResult)>, StoppingWorker) {
        self.deadline.get_or_init(|| Instant::now() + FINISH_TIMEOUT);
        self.thread.finish()
    }
}

/// What is remembered about a file from one job to the next, even if the worker is replaced.
#[derive(Default)]
struct FileHistory {
    /// How many times the file has crashed or stalled a worker.
    failures: u32,
    build_id: String,
}

/// The state of the symbolizer's thread. It calls the worker, retries, and downloads debug files.
struct Supervisor {
    worker: Worker,
    folders: Arc<DebugFolders>,
    debuginfod: Option<Debuginfod>,
    wants_lines: bool,
    history: FxHashMap<u64, FileHistory>,
    /// The time by which all jobs must be done. It is set when sampling ends.
    deadline: Arc<OnceLock<Instant>>,
}

impl Supervisor {
    fn handle(&mut self, command: SymbolizerCommand) -> Option<(SymbolizeJob, SymbolizeResult)> {
        match command {
            SymbolizerCommand::Symbolize(job) => {
                let result = match threads::catch_panic(|| self.symbolize(&job)) {
                    Some(Err(Unnamed::FileUnreadable)) if limits::is_memory_tight() => {
                        Err(Unnamed::MemoryLimit)
                    }
                    Some(result) => result,
                    None => Err(Unnamed::Interrupted),
                };
                Some((job, result))
            }
            SymbolizerCommand::Forget(keys) => {
                for key in &keys {
                    self.history.remove(key);
                }
                self.worker.notify::<SymbolizeResult>(&SymbolWorkerRequest::Forget(keys));
                None
            }
            SymbolizerCommand::EvictCold => {
                self.worker.notify::<SymbolizeResult>(&SymbolWorkerRequest::EvictCold);
                None
            }
        }
    }

    fn symbolize(&mut self, job: &SymbolizeJob) -> SymbolizeResult {
        let mut candidates = Candidates { binary: None, root: None, folders: self.folders.clone() };
        let binary = BinaryDescription {
            build_id: self.history.entry(job.key).or_default().build_id.clone(),
            folders: self.folders.count(),
            skip_lines: !self.wants_lines,
            ..BinaryDescription::default()
        };
        let file_offsets = job.file_offsets.clone();
        let mut request =
            SymbolizeRequest { key: job.key, binary, file_offsets, ..SymbolizeRequest::default() };
        let located;
        let mut fds = Vec::new();
        match &job.subject {
            SymbolSource::Mapped(file) => {
                located = file.path_fd()?;
                fds.push(located.as_fd());
                (candidates.binary, candidates.root) = (Some(file.clone()), file.root.clone());
                request.binary.path = file.path.as_os_str().as_bytes().into();
                request.version = file.version;
            }
            SymbolSource::Stored(module) => {
                request.binary.path = module.path.clone().into();
                request.binary.build_id = module.build_id.clone();
                request.binary.segments = module.segments.clone();
            }
        }
        let opener = Opener::new(move |wanted| candidates.open(wanted));
        loop {
            let symbolized = self.call_with_retry(&mut request, &fds, &opener)?;
            self.history.entry(job.key).or_default().build_id.clone_from(&symbolized.build_id);
            let name = String::from_utf8_lossy(&request.binary.path);
            let download = |client: &mut Debuginfod| {
                symbolized.wanted.iter().any(|build_id| client.fetch(build_id, &name))
            };
            // A downloaded debug file may in turn need a dwz supplement. The loop ends because no
            // build id is downloaded twice.
            request.bypass_cache = self.debuginfod.as_mut().is_some_and(download);
            if !request.bypass_cache {
                return Ok(symbolized);
            }
        }
    }

    /// After a file has crashed or stalled a worker once, it is tried again without its DWARF.
    fn call_with_retry(
        &mut self,
        request: &mut SymbolizeRequest,
        fds: &[BorrowedFd],
        opener: &Opener,
    ) -> SymbolizeResult {
        let history = self.history.entry(request.key).or_default();
        loop {
            let time_left =
                self.deadline.get().map(|at| at.saturating_duration_since(Instant::now()));
            if history.failures >= MAX_FAILURES || time_left == Some(Duration::ZERO) {
                return Err(Unnamed::FileUnreadable);
            }
            request.binary.skip_dwarf = history.failures > 0
                || time_left.is_some_and(|left| left < FINISH_TIMEOUT / 2)
                || signals::is_cancelled();
            let message = SymbolWorkerRequest::Symbolize(request.clone());
            match self.worker.call(&message, fds, Some(opener)) {
                Ok(result) => return result,
                // During a shutdown there may still be time to read the symbol table alone.
                Err(WorkerError::Interrupted) if !request.binary.skip_dwarf => {}
                Err(error) => match Unnamed::from(error) {
                    Unnamed::FileUnreadable => history.failures += 1,
                    reason => return Err(reason),
                },
            }
        }
    }
}
