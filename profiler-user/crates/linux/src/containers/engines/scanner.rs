//! Scans the engines' state folders on a background thread.
//!
//! A folder may be on a file system that hangs. The stuck thread is then abandoned, and a new thread
//! starts the scan again and skips that folder.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::discovery;
use super::errors::{StateError, StateErrorCounts};
use super::state_dir::{FsRoot, StateDir, StateReader, Trust};
use super::state_file::ContainerRecord;
use crate::os::{capabilities, threads};

/// A scan that makes no progress for this long is abandoned.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The time allowed for the whole of a folder that a user can write to.
const USER_DIR_TIMEOUT: Duration = Duration::from_secs(1);

/// A state file's contents. They are parsed again only when its size or mtime changes.
#[derive(Clone)]
pub struct ParsedFile {
    size_and_mtime: (u64, i64, u32),
    records: Result<Arc<[ContainerRecord]>, StateError>,
}

type ParsedFiles = FxHashMap<PathBuf, ParsedFile>;

/// The latest result of reading one state folder.
pub struct ScannedDir {
    pub dir: StateDir,
    pub files: Arc<ParsedFiles>,
    /// This is false while a thread is still reading the folder, so that `files` may be out of date.
    pub is_current: bool,
}

impl ScannedDir {
    pub fn records(&self) -> impl Iterator<Item = &ContainerRecord> {
        self.files.values().flat_map(|file| file.records.as_deref().unwrap_or_default())
    }
}

/// One unit of work in a scan. Every kind but `ReadDir` discovers further steps.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum ScanStep {
    /// Finds the default state folders and the logged-in users under a root.
    Discover(FsRoot),
    /// Finds the state folders that the system's configuration files name.
    ConfigFiles(FsRoot),
    /// Finds the state folders that the running daemons' command lines name.
    Daemons(FsRoot),
    /// Finds the state folders of the rootless engines of the user with this uid.
    User(FsRoot, u32),
    ReadDir(StateDir),
}

/// What the scanner shares with its threads, including those that it has abandoned.
#[derive(Default)]
struct SharedScanState {
    /// The steps that some thread is working on. Other threads skip them.
    in_progress: BTreeSet<ScanStep>,
    /// The steps that each discovery step found, kept so that later scans need not repeat it.
    discovered: BTreeMap<ScanStep, Vec<ScanStep>>,
    files: BTreeMap<StateDir, Arc<ParsedFiles>>,
    /// The errors from the latest run of each step.
    errors: BTreeMap<ScanStep, StateErrorCounts>,
}

struct RunningScan {
    started: Instant,
    /// This channel carries nothing, and disconnects when the thread ends.
    finished: Receiver<()>,
    /// The thread increments this for each step and each file.
    progress: Arc<AtomicU64>,
    /// The last value of `progress` that was seen, and when it was first seen.
    last_progress: (u64, Instant),
}

pub struct StateScanner {
    initial_steps: Vec<ScanStep>,
    shared: Arc<Mutex<SharedScanState>>,
    running: Option<RunningScan>,
    /// Whether the thread for the latest scan could not be started.
    spawn_failed: bool,
}

fn lock(shared: &Mutex<SharedScanState>) -> MutexGuard<'_, SharedScanState> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl StateScanner {
    /// Each scan reads `dirs`, and the state folders that it discovers under `fs_roots`.
    pub fn new(dirs: Vec<StateDir>, fs_roots: &[FsRoot]) -> Self {
        let discover = fs_roots.iter().copied().map(ScanStep::Discover);
        let initial_steps = dirs.into_iter().map(ScanStep::ReadDir).chain(discover).collect();
        Self { initial_steps, shared: Arc::default(), running: None, spawn_failed: false }
    }

    /// Starts a scan, unless one is running.
    pub fn start(&mut self) {
        if self.running.is_some() {
            return;
        }
        let (steps, shared) = (self.initial_steps.clone(), self.shared.clone());
        let (progress, started) = (Arc::<AtomicU64>::default(), Instant::now());
        let (sender, finished) = mpsc::channel();
        self.running = Some(RunningScan {
            started,
            finished,
            progress: progress.clone(),
            last_progress: (0, started),
        });
        let spawned = threads::spawn_detached("containers", move || {
            let _disconnects_on_drop = sender;
            scan(steps, &shared, &progress);
        });
        self.spawn_failed = spawned.is_err();
        if let Err(error) = spawned {
            log::debug!("cannot read the container runtimes' state: {error}");
        }
    }

    /// Waits up to `timeout` for the running scan, and returns its start time if it has finished. A
    /// scan that has stalled is replaced by a new one.
    pub fn wait(&mut self, timeout: Duration) -> Option<Instant> {
        let running = self.running.as_mut()?;
        if running.finished.recv_timeout(timeout) != Err(RecvTimeoutError::Timeout) {
            return self.running.take().map(|scan| scan.started);
        }
        let progress = running.progress.load(Ordering::Relaxed);
        if progress != running.last_progress.0 {
            running.last_progress = (progress, Instant::now());
        } else if running.last_progress.1.elapsed() > STALL_TIMEOUT {
            log::info!(
                "a folder of a container runtime does not answer, so its containers show by their ids"
            );
            self.abandon_scan();
            self.start();
        }
        None
    }

    /// Gives up on the running scan, and counts the steps that are stuck as timed out.
    fn abandon_scan(&mut self) {
        self.running = None;
        let mut shared = lock(&self.shared);
        for step in shared.in_progress.clone() {
            let errors = StateErrorCounts::default();
            errors.count(StateError::TimedOut);
            shared.errors.insert(step, errors);
        }
    }

    /// Returns the latest result for each state folder, the least trusted first.
    pub fn results(&self) -> Vec<ScannedDir> {
        let shared = lock(&self.shared);
        let result = |(dir, files): (&StateDir, &Arc<ParsedFiles>)| ScannedDir {
            dir: dir.clone(),
            files: files.clone(),
            is_current: !shared.in_progress.contains(&ScanStep::ReadDir(dir.clone())),
        };
        shared.files.iter().map(result).collect()
    }

    /// Adds up the errors from the latest run of every step.
    pub fn errors(&self) -> StateErrorCounts {
        let total = StateErrorCounts::default();
        lock(&self.shared).errors.values().for_each(|errors| total.add(errors));
        if self.spawn_failed {
            total.count(StateError::Unreadable);
        }
        total
    }

    /// Makes the next scan repeat its discovery steps.
    pub fn forget_discovered_dirs(&mut self) {
        lock(&self.shared).discovered.clear();
    }
}

/// Runs `initial_steps`, and every step that they lead to, once each.
fn scan(initial_steps: Vec<ScanStep>, shared: &Mutex<SharedScanState>, progress: &AtomicU64) {
    let (mut queue, mut seen) = (VecDeque::from(initial_steps), BTreeSet::new());
    while let Some(step) = queue.pop_front() {
        if !seen.insert(step.clone()) {
            continue;
        }
        let cached = lock(shared).discovered.get(&step).cloned();
        if let Some(next_steps) = cached {
            queue.extend(next_steps);
        } else if lock(shared).in_progress.insert(step.clone()) {
            queue.extend(run_step(&step, shared, progress));
            lock(shared).in_progress.remove(&step);
        }
        progress.fetch_add(1, Ordering::Relaxed);
    }
    let mut shared = lock(shared);
    shared.files.retain(|dir, _| seen.contains(&ScanStep::ReadDir(dir.clone())));
    shared.errors.retain(|step, _| seen.contains(step));
}

/// Runs one step and stores its result in `shared`. Returns the steps that it discovered.
fn run_step(
    step: &ScanStep,
    shared: &Mutex<SharedScanState>,
    progress: &AtomicU64,
) -> Vec<ScanStep> {
    let _capabilities = match step {
        ScanStep::ReadDir(dir) if dir.trust == Trust::CommandLine => capabilities::lower(),
        _ => capabilities::raise(),
    };
    let errors = StateErrorCounts::default();
    let next_steps = discover(step, &errors).unwrap_or_default();
    if let ScanStep::ReadDir(dir) = step {
        let previous = lock(shared).files.get(dir).cloned().unwrap_or_default();
        let files = read_state_dir(dir, &previous, progress, &errors);
        lock(shared).files.insert(dir.clone(), Arc::new(files));
    } else {
        lock(shared).discovered.insert(step.clone(), next_steps.clone());
    }
    lock(shared).errors.insert(step.clone(), errors);
    next_steps
}

/// Returns the steps that `step` leads to, or `None` if its root directory cannot be opened.
fn discover(step: &ScanStep, errors: &StateErrorCounts) -> Option<Vec<ScanStep>> {
    let open = |root| StateReader::open(root, Trust::System, errors);
    let read_each = |dirs: Vec<StateDir>| Vec::from_iter(dirs.into_iter().map(ScanStep::ReadDir));
    Some(match *step {
        ScanStep::Discover(root) if discovery::needs_scan(root) => {
            let users = discovery::logged_in_users(&open(root)?);
            let mut steps = read_each(discovery::default_dirs(root));
            steps.extend([ScanStep::ConfigFiles(root), ScanStep::Daemons(root)]);
            steps.extend(users.into_iter().map(|uid| ScanStep::User(root, uid)));
            steps
        }
        ScanStep::ConfigFiles(root) => read_each(discovery::configured_dirs(&open(root)?, root)),
        ScanStep::Daemons(root) => read_each(discovery::daemon_dirs(&open(root)?, root)),
        ScanStep::User(root, uid) => read_each(discovery::user_dirs(&open(root)?, root, uid)),
        ScanStep::Discover(_) | ScanStep::ReadDir(_) => Vec::new(),
    })
}

/// Reads the state files in `dir`. Those that are unchanged since `previous` are not parsed again.
fn read_state_dir(
    dir: &StateDir,
    previous: &ParsedFiles,
    progress: &AtomicU64,
    errors: &StateErrorCounts,
) -> ParsedFiles {
    let mut files = ParsedFiles::default();
    let Some(reader) = StateReader::open(dir.fs_root, dir.trust, errors) else { return files };
    let (start, mut total_bytes) = (Instant::now(), 0);
    for (path, format) in discovery::candidate_files(&reader, &dir.path) {
        progress.fetch_add(1, Ordering::Relaxed);
        if matches!(dir.trust, Trust::User(_)) && start.elapsed() > USER_DIR_TIMEOUT {
            errors.count(StateError::TimedOut);
            break;
        }
        let Some((path_fd, stat)) = reader.find_file(&path) else { continue };
        total_bytes += stat.stx_size;
        if total_bytes > dir.trust.limits().total_bytes {
            errors.count(StateError::TooLarge);
            break;
        }
        let size_and_mtime = (stat.stx_size, stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec);
        let parsed = match previous.get(&path) {
            Some(parsed) if parsed.size_and_mtime == size_and_mtime => parsed.clone(),
            _ => {
                let Some(json) = reader.read_text(&path_fd) else { continue };
                ParsedFile { size_and_mtime, records: format.parse(&path, &json).map(Arc::from) }
            }
        };
        if let Err(error) = parsed.records {
            errors.count(error);
        }
        files.insert(path, parsed);
    }
    files
}
