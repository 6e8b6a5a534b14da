//! A worker whose answers are not waited for.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Worker;
use crate::profile::Overhead;

/// Each question has a tag, which comes back with its answer: `None` if the worker failed.
pub struct Background<Tag, Q, A> {
    questions: mpsc::Sender<(Tag, Q, Vec<OwnedFd>)>,
    answers: mpsc::Receiver<(Tag, Option<A>)>,
    unanswered: usize,
    thread: JoinHandle<Overhead>,
}

impl<Tag: Send + 'static, Q: Serialize + Send + 'static, A: DeserializeOwned + Send + 'static>
    Background<Tag, Q, A>
{
    pub fn new(subcommand: &'static str, time_limit: Duration) -> Self {
        let ((questions, queue), (done, answers)) =
            (mpsc::channel::<(Tag, Q, Vec<OwnedFd>)>(), mpsc::channel());
        let thread = std::thread::spawn(move || {
            let mut worker = Worker::new(subcommand, time_limit);
            for (tag, question, fds) in queue {
                let answer = worker.ask(&question, &Vec::from_iter(fds.iter().map(AsFd::as_fd)));
                if done.send((tag, answer)).is_err() {
                    break;
                }
            }
            worker.finish()
        });
        Self { questions, answers, unanswered: 0, thread }
    }

    pub fn ask(&mut self, tag: Tag, question: Q, fds: Vec<OwnedFd>) {
        self.unanswered += usize::from(self.questions.send((tag, question, fds)).is_ok());
    }

    pub fn is_idle(&self) -> bool {
        self.unanswered == 0
    }

    pub fn ready(&mut self) -> Vec<(Tag, Option<A>)> {
        let answers = Vec::from_iter(self.answers.try_iter());
        self.unanswered -= answers.len();
        answers
    }

    /// Returns what the worker cost, unless it is still busy.
    pub fn finish(self) -> Overhead {
        drop(self.questions);
        if self.unanswered > 0 {
            Overhead::default()
        } else {
            self.thread.join().unwrap_or_default()
        }
    }
}
