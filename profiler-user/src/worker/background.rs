//! A worker whose answers are not waited for.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Queue, Worker};
use crate::profile::Overhead;

type Asked<Tag, Q> = (Tag, Q, Vec<OwnedFd>);

/// Each question has a tag, which comes back with its answer: `None` if the worker failed.
pub struct Background<Tag, Q, A> {
    queue: Queue<Asked<Tag, Q>, (Tag, Option<A>)>,
    unanswered: usize,
}

impl<Tag: Send + 'static, Q: Serialize + Send + 'static, A: DeserializeOwned + Send + 'static>
    Background<Tag, Q, A>
{
    pub fn new(subcommand: &'static str, time_limit: Duration) -> Self {
        let ask = |worker: &mut Worker, (tag, question, fds): Asked<Tag, Q>| {
            Some((tag, worker.ask(&question, &Vec::from_iter(fds.iter().map(AsFd::as_fd)))))
        };
        let queue = Queue::start(Worker::new(subcommand, time_limit), ask, Worker::finish);
        Self { queue, unanswered: 0 }
    }

    pub fn ask(&mut self, tag: Tag, question: Q, fds: Vec<OwnedFd>) {
        self.unanswered += usize::from(self.queue.submit((tag, question, fds)));
    }

    pub fn is_idle(&self) -> bool {
        self.unanswered == 0
    }

    pub fn ready(&mut self) -> Vec<(Tag, Option<A>)> {
        let answers = self.queue.ready();
        self.unanswered -= answers.len();
        answers
    }

    /// Returns what the worker cost, unless it is still busy.
    pub fn finish(self) -> Overhead {
        if self.is_idle() { self.queue.finish().1.cost() } else { Overhead::default() }
    }
}
