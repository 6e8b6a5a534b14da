//! A thread that works through orders in turn, with a worker that it may have to wait for.

use std::sync::mpsc;
use std::thread::JoinHandle;

use bpfprof_profile::Overhead;

use crate::os::limits::Limit;
use crate::os::threads;

pub struct Queue<Order, Answer> {
    orders: mpsc::Sender<Order>,
    answers: mpsc::Receiver<Answer>,
    thread: JoinHandle<Overhead>,
}

impl<Order: Send + 'static, Answer: Send + 'static> Queue<Order, Answer> {
    /// `stop` ends the worker in `state`, and returns what it cost.
    pub fn start<State: Send + 'static>(
        name: &str,
        mut state: State,
        handle: fn(&mut State, Order) -> Option<Answer>,
        stop: fn(State) -> Overhead,
    ) -> Result<Self, Limit> {
        let ((orders, queue), (done, answers)) = (mpsc::channel(), mpsc::channel());
        let thread = threads::spawn(name, move || {
            super::take_short_turns();
            let mut answers = queue.into_iter().filter_map(|order| handle(&mut state, order));
            let _ = answers.try_for_each(|answer| done.send(answer));
            drop(done);
            stop(state)
        });
        Ok(Self { orders, answers, thread: thread.or(Err(Limit::Processes))? })
    }

    pub fn submit(&self, order: Order) {
        // The thread is gone only after a panic, which ends the recording.
        let _ = self.orders.send(order);
    }

    pub fn ready(&self) -> Vec<Answer> {
        self.answers.try_iter().collect()
    }

    /// Waits for the remaining answers.
    pub fn finish(self) -> (Vec<Answer>, Stopping) {
        drop(self.orders);
        (self.answers.iter().collect(), Stopping(Some(self.thread)))
    }
}

/// A thread that is stopping its worker, which need not hold up what comes next.
#[derive(Default)]
pub struct Stopping(Option<JoinHandle<Overhead>>);

impl Stopping {
    /// Waits for it.
    pub fn cost(self) -> Overhead {
        self.0.and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}
