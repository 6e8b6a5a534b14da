//! Runs closures that use a worker on a background thread, so that the caller never waits for them.

use std::time::Duration;

use bpfprof_profile::Overhead;

use super::{Worker, WorkerThread};
use crate::os::threads;

type BoxedJob<Output> = Box<dyn FnOnce(&mut Worker) -> Option<Output> + Send>;
/// A job's tag and its output, which is `None` if the job failed or could not be run.
type JobResult<Tag, Output> = (Tag, Option<Output>);
type JobThread<Tag, Output> = WorkerThread<(Tag, BoxedJob<Output>), JobResult<Tag, Output>>;

/// A queue of jobs for one worker. Each job has a tag, which is returned with its output.
pub struct BackgroundJobs<Tag, Output> {
    subcommand: &'static str,
    timeout: Duration,
    /// The thread is started by the first job, since most recordings never have one.
    thread: Option<JobThread<Tag, Output>>,
    /// The jobs for which no thread could be started.
    rejected: Vec<JobResult<Tag, Output>>,
    /// How many jobs have been submitted and not yet returned by [`Self::ready`].
    pending: usize,
}

impl<Tag: Send + 'static, Output: Send + 'static> BackgroundJobs<Tag, Output> {
    pub fn new(subcommand: &'static str, timeout: Duration) -> Self {
        Self { subcommand, timeout, thread: None, rejected: Vec::new(), pending: 0 }
    }

    pub fn submit(
        &mut self,
        tag: Tag,
        job: impl FnOnce(&mut Worker) -> Option<Output> + Send + 'static,
    ) {
        let run = |worker: &mut Worker, (tag, job): (Tag, BoxedJob<Output>)| {
            Some((tag, threads::catch_panic(|| job(worker)).flatten()))
        };
        if self.thread.is_none() {
            let worker = Worker::new(self.subcommand, self.timeout);
            // The only error is the process limit. Spawning the thread has already noted that for
            // the summary, and the job is returned as failed.
            self.thread = WorkerThread::start("jit", worker, run, Worker::finish).ok();
        }
        match &self.thread {
            Some(thread) => thread.submit((tag, Box::new(job))),
            None => self.rejected.push((tag, None)),
        }
        self.pending += 1;
    }

    pub fn is_idle(&self) -> bool {
        self.pending == 0
    }

    /// Returns the jobs that have finished since the last call, without waiting.
    pub fn ready(&mut self) -> Vec<JobResult<Tag, Output>> {
        let mut results = std::mem::take(&mut self.rejected);
        results.extend(self.thread.iter().flat_map(WorkerThread::ready));
        self.pending -= results.len();
        results
    }

    /// Returns the worker's overhead. A worker that is still busy is not waited for, and counts as 0.
    pub fn finish(self) -> Overhead {
        let thread = self.thread.filter(|_| self.pending == 0);
        thread.map(|thread| thread.finish().1.overhead()).unwrap_or_default()
    }
}
