//! Has addresses named in the background, by a worker process that may crash or stall.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::protocol::{self, Question, Reply};
use super::worker::SUBCOMMAND;
use crate::process::File;
use crate::profile::{Id, Overhead, Unnamed};
use crate::target::procfs;

const TIME_FOR_ONE_FILE: Duration = Duration::from_secs(20);
/// After the end of sampling, for all files together.
const TIME_TO_FINISH: Duration = Duration::from_secs(120);

pub struct Job {
    pub id: Id<File>,
    pub file: Arc<File>,
    pub file_offsets: Vec<u64>,
}

pub struct Namer {
    jobs: mpsc::Sender<Job>,
    done: mpsc::Receiver<(Job, Reply)>,
    deadline: Arc<OnceLock<Instant>>,
    thread: JoinHandle<Overhead>,
}

impl Namer {
    pub fn start() -> Self {
        let ((jobs, queue), (replies, done)) = (mpsc::channel::<Job>(), mpsc::channel());
        let deadline = Arc::<OnceLock<Instant>>::default();
        let mut supervisor = Supervisor { deadline: deadline.clone(), ..Supervisor::default() };
        let thread = std::thread::spawn(move || {
            for job in queue {
                let reply = supervisor.ask(&job);
                let _ = replies.send((job, reply));
            }
            supervisor.stop_worker();
            supervisor.cost
        });
        Self { jobs, done, deadline, thread }
    }

    pub fn submit(&self, job: Job) {
        let _ = self.jobs.send(job);
    }

    pub fn ready(&self) -> Vec<(Job, Reply)> {
        self.done.try_iter().collect()
    }

    /// Waits for the remaining replies. Also returns what the workers cost.
    pub fn finish(self) -> (Vec<(Job, Reply)>, Overhead) {
        let _ = self.deadline.set(Instant::now() + TIME_TO_FINISH);
        drop(self.jobs);
        (self.done.iter().collect(), self.thread.join().unwrap_or_default())
    }
}

#[derive(Default)]
struct Supervisor {
    worker: Option<(Child, UnixStream)>,
    /// Files that crashed or stalled a worker.
    hopeless: FxHashSet<Id<File>>,
    deadline: Arc<OnceLock<Instant>>,
    cost: Overhead,
}

impl Supervisor {
    fn ask(&mut self, job: &Job) -> Reply {
        let file = job.file.locate()?;
        if self.hopeless.contains(&job.id)
            || self.deadline.get().is_some_and(|at| *at < Instant::now())
        {
            return Err(Unnamed::FileUnreadable);
        }
        let question = Question {
            key: job.id.index(),
            stamp: job.file.stamp,
            file_offsets: job.file_offsets.clone(),
        };
        // A worker may also die of what earlier files left in its memory, so a new one gets a try.
        for _ in 0..if self.worker.is_some() { 2 } else { 1 } {
            match self.exchange(&question, &file) {
                Ok(reply) => return reply,
                Err(error) => {
                    log::debug!("the symbol worker failed on {}: {error}", job.file.path.display());
                    self.stop_worker();
                    if error.kind() == io::ErrorKind::WouldBlock {
                        break;
                    }
                }
            }
        }
        self.hopeless.insert(job.id);
        Err(Unnamed::FileUnreadable)
    }

    fn exchange(&mut self, question: &Question, file: &OwnedFd) -> io::Result<Reply> {
        let (_, socket) = match &mut self.worker {
            Some(worker) => worker,
            none => none.insert(start_worker()?),
        };
        protocol::send(socket, question, &[file.as_fd()])?;
        Ok(protocol::receive(socket)?.0)
    }

    fn stop_worker(&mut self) {
        let Some((mut child, _socket)) = self.worker.take() else { return };
        self.cost.peak_rss_bytes =
            self.cost.peak_rss_bytes.max(procfs::peak_rss(child.id()).unwrap_or(0));
        self.cost.cpu_seconds += procfs::cpu_seconds(child.id()).unwrap_or(0.0);
        let _ = child.kill();
        // One that is stuck in a file system cannot die yet, and must not hold us up.
        let (reaped, waited) = mpsc::channel();
        std::thread::spawn(move || reaped.send(child.wait()));
        let _ = waited.recv_timeout(Duration::from_secs(1));
    }
}

fn start_worker() -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(TIME_FOR_ONE_FILE))?;
    ours.set_write_timeout(Some(TIME_FOR_ONE_FILE))?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("bpfprof").arg(SUBCOMMAND).stdin(OwnedFd::from(theirs));
    // In a group of its own, it does not get the terminal's Ctrl-C.
    command.stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    Ok((command.spawn()?, ours))
}
