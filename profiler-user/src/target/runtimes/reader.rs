//! Reads the runtimes' state on a thread of its own. A folder may be on a file system that hangs, and
//! then that thread is left behind, and the next one passes the folder over.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::folders;
use super::root::{Root, Top, Tree, Trust};
use super::state::Entry;
use crate::os::{capabilities, threads};

/// A pass that gets no further for this long is given up. A user's folder gets half of it in all.
const TIME_FOR_ONE_STEP: Duration = Duration::from_secs(2);

/// By path: the file's size and time, and what it said.
pub type StateFiles = FxHashMap<PathBuf, ((u64, i64, u32), Arc<[Entry]>)>;

/// One step of a pass. All but the last kind lead to others.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Top(Top),
    Settings(Top),
    Daemons(Top),
    User(Top, u32),
    State(Root),
}

#[derive(Default)]
struct Shared {
    /// What some thread is reading.
    busy: BTreeSet<Source>,
    leads_to: BTreeMap<Source, Vec<Source>>,
    states: BTreeMap<Root, Arc<StateFiles>>,
}

/// One thread's way through all sources.
struct Pass {
    started: Instant,
    /// It is closed when the pass ends.
    end: Receiver<()>,
    steps: Arc<AtomicU64>,
    /// The number of steps when that last changed.
    last_progress: (u64, Instant),
}

pub struct Reader {
    first: Vec<Source>,
    shared: Arc<Mutex<Shared>>,
    pass: Option<Pass>,
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Reader {
    /// Besides `roots`, it finds those that are under `tops`.
    pub fn new(roots: Vec<Root>, tops: &[Top]) -> Self {
        let first =
            roots.into_iter().map(Source::State).chain(tops.iter().copied().map(Source::Top));
        Self { first: first.collect(), shared: Arc::default(), pass: None }
    }

    /// Does nothing while a pass is under way.
    pub fn start_pass(&mut self) {
        if self.pass.is_some() {
            return;
        }
        let (first, shared, steps) =
            (self.first.clone(), self.shared.clone(), Arc::<AtomicU64>::default());
        let ((running, end), started) = (mpsc::channel(), Instant::now());
        self.pass = Some(Pass { started, end, steps: steps.clone(), last_progress: (0, started) });
        let read = move || {
            let _running = running;
            visit_all(first, &shared, &steps);
        };
        if let Err(error) = threads::spawn_expendable("containers", read) {
            log::debug!("cannot read the container runtimes' state: {error}");
        }
    }

    /// Waits for at most `time`. If the pass has ended, returns when it started.
    pub fn finish_pass(&mut self, time: Duration) -> Option<Instant> {
        let pass = self.pass.as_mut()?;
        if pass.end.recv_timeout(time) != Err(RecvTimeoutError::Timeout) {
            return self.pass.take().map(|pass| pass.started);
        }
        let steps = pass.steps.load(Ordering::Relaxed);
        if steps != pass.last_progress.0 {
            pass.last_progress = (steps, Instant::now());
        } else if pass.last_progress.1.elapsed() > TIME_FOR_ONE_STEP {
            log::info!(
                "a folder of a container runtime does not answer, so its containers show by their ids"
            );
            self.pass = None;
            self.start_pass();
        }
        None
    }

    /// The least trusted first, each with whether it is up to date.
    pub fn states(&self) -> Vec<(Root, Arc<StateFiles>, bool)> {
        let shared = lock(&self.shared);
        let is_current = |root: &Root| !shared.busy.contains(&Source::State(root.clone()));
        shared
            .states
            .iter()
            .map(|(root, files)| (root.clone(), files.clone(), is_current(root)))
            .collect()
    }

    /// The next pass looks for roots again.
    pub fn forget_roots(&mut self) {
        lock(&self.shared).leads_to.clear();
    }
}

fn visit_all(first: Vec<Source>, shared: &Mutex<Shared>, steps: &AtomicU64) {
    let (mut waiting, mut seen) = (std::collections::VecDeque::from(first), BTreeSet::new());
    while let Some(source) = waiting.pop_front() {
        if !seen.insert(source.clone()) {
            continue;
        }
        let known = lock(shared).leads_to.get(&source).cloned();
        if let Some(next) = known {
            waiting.extend(next);
        } else if lock(shared).busy.insert(source.clone()) {
            waiting.extend(visit(&source, shared, steps));
            lock(shared).busy.remove(&source);
        }
        steps.fetch_add(1, Ordering::Relaxed);
    }
    lock(shared).states.retain(|root, _| seen.contains(&Source::State(root.clone())));
}

fn visit(source: &Source, shared: &Mutex<Shared>, steps: &AtomicU64) -> Vec<Source> {
    let is_given = matches!(source, Source::State(root) if root.trust == Trust::Given);
    let _rights = if is_given { capabilities::lower() } else { capabilities::raise() };
    if let Source::State(root) = source {
        let before = lock(shared).states.get(root).cloned().unwrap_or_default();
        let files = read_state(root, &before, steps).unwrap_or_default();
        lock(shared).states.insert(root.clone(), Arc::new(files));
        return Vec::new();
    }
    let next = follow(source).unwrap_or_default();
    lock(shared).leads_to.insert(source.clone(), next.clone());
    next
}

fn follow(source: &Source) -> Option<Vec<Source>> {
    let tree = |top| Tree::open(top, Trust::System);
    let states = |roots: Vec<Root>| Vec::from_iter(roots.into_iter().map(Source::State));
    Some(match *source {
        Source::Top(top) if folders::is_worth_reading(top) => {
            let users = folders::users(&tree(top)?).into_iter().map(|uid| Source::User(top, uid));
            let others = [Source::Settings(top), Source::Daemons(top)].into_iter().chain(users);
            states(folders::usual_roots(top)).into_iter().chain(others).collect()
        }
        Source::Settings(top) => states(folders::roots_in_settings(&tree(top)?, top)),
        Source::Daemons(top) => states(folders::roots_of_daemons(&tree(top)?, top)),
        Source::User(top, uid) => states(folders::roots_of_user(&tree(top)?, top, uid)),
        Source::Top(_) | Source::State(_) => Vec::new(),
    })
}

/// Parses only the files that are new or have changed.
fn read_state(root: &Root, before: &StateFiles, steps: &AtomicU64) -> Option<StateFiles> {
    let (tree, start) = (Tree::open(root.top, root.trust)?, Instant::now());
    let (mut files, mut bytes) = (StateFiles::default(), 0);
    for (path, layout) in folders::state_files(&tree, &root.folder) {
        steps.fetch_add(1, Ordering::Relaxed);
        if matches!(root.trust, Trust::User(_)) && start.elapsed() > TIME_FOR_ONE_STEP / 2 {
            break;
        }
        let Some((located, status)) = tree.file(&path) else { continue };
        bytes += status.stx_size;
        if bytes > root.trust.limits().all_bytes {
            break;
        }
        let stamp = (status.stx_size, status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec);
        let entries = match before.get(&path) {
            Some((then, entries)) if *then == stamp => entries.clone(),
            _ => {
                let Some(json) = tree.read(&located) else { continue };
                layout.parse(&path, &json).unwrap_or_default().into()
            }
        };
        files.insert(path, (stamp, entries));
    }
    Some(files)
}
