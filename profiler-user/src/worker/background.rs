//! Jobs for a worker whose results are not waited for.

use std::time::Duration;

use bpfprof_profile::Overhead;

use super::{Queue, Worker};
use crate::os::threads;

type Job<A> = Box<dyn FnOnce(&mut Worker) -> Option<A> + Send>;
type JobQueue<Tag, A> = Queue<(Tag, Job<A>), (Tag, Option<A>)>;

/// Each job has a tag, which comes back with its result: `None` if it failed.
pub struct Background<Tag, A> {
    subcommand: &'static str,
    time_limit: Duration,
    /// It is started for the first job, which most recordings never have.
    queue: Option<JobQueue<Tag, A>>,
    /// The jobs for which no thread could be started.
    refused: Vec<(Tag, Option<A>)>,
    unfinished: usize,
}

impl<Tag: Send + 'static, A: Send + 'static> Background<Tag, A> {
    pub fn new(subcommand: &'static str, time_limit: Duration) -> Self {
        Self { subcommand, time_limit, queue: None, refused: Vec::new(), unfinished: 0 }
    }

    pub fn submit(
        &mut self,
        tag: Tag,
        job: impl FnOnce(&mut Worker) -> Option<A> + Send + 'static,
    ) {
        let run = |worker: &mut Worker, (tag, job): (Tag, Job<A>)| {
            Some((tag, threads::survive_panic(|| job(worker)).flatten()))
        };
        if self.queue.is_none() {
            let worker = Worker::new(self.subcommand, self.time_limit);
            self.queue = Queue::start("jit", worker, run, Worker::finish).ok();
        }
        match &self.queue {
            Some(queue) => queue.submit((tag, Box::new(job))),
            None => self.refused.push((tag, None)),
        }
        self.unfinished += 1;
    }

    pub fn is_idle(&self) -> bool {
        self.unfinished == 0
    }

    pub fn ready(&mut self) -> Vec<(Tag, Option<A>)> {
        let mut results = std::mem::take(&mut self.refused);
        results.extend(self.queue.iter().flat_map(Queue::ready));
        self.unfinished -= results.len();
        results
    }

    /// Returns what the worker cost, unless it is still busy.
    pub fn finish(self) -> Overhead {
        let queue = self.queue.filter(|_| self.unfinished == 0);
        queue.map(|queue| queue.finish().1.cost()).unwrap_or_default()
    }
}
