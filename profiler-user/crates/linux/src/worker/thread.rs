//! A thread that owns a worker and handles requests in order, so that only this thread blocks on it.

use std::sync::mpsc;
use std::thread::JoinHandle;

use bpfprof_profile::Overhead;

use crate::os::limits::Limit;
use crate::os::threads;

pub struct WorkerThread<Request, Response> {
    requests: mpsc::Sender<Request>,
    responses: mpsc::Receiver<Response>,
    thread: JoinHandle<Overhead>,
}

impl<Request: Send + 'static, Response: Send + 'static> WorkerThread<Request, Response> {
    /// `state` holds the worker. `handle` runs for each request, and returns `None` if the request
    /// has no response. `stop` runs last: it stops the worker and returns its overhead.
    pub fn start<State: Send + 'static>(
        name: &str,
        mut state: State,
        handle: fn(&mut State, Request) -> Option<Response>,
        stop: fn(State) -> Overhead,
    ) -> Result<Self, Limit> {
        let (requests, incoming) = mpsc::channel();
        let (outgoing, responses) = mpsc::channel();
        let thread = threads::spawn(name, move || {
            super::use_short_time_slice();
            for response in incoming.into_iter().filter_map(|request| handle(&mut state, request)) {
                if outgoing.send(response).is_err() {
                    break;
                }
            }
            // Closing the channel lets `finish` return while the worker is still being stopped.
            drop(outgoing);
            stop(state)
        });
        Ok(Self { requests, responses, thread: thread.or(Err(Limit::Processes))? })
    }

    pub fn submit(&self, request: Request) {
        // Sending fails only if the thread has panicked, and a panic ends the recording.
        let _ = self.requests.send(request);
    }

    /// Returns the responses that have arrived since the last call, without waiting.
    pub fn ready(&self) -> Vec<Response> {
        self.responses.try_iter().collect()
    }

    /// Waits for the remaining responses.
    pub fn finish(self) -> (Vec<Response>, StoppingWorker) {
        drop(self.requests);
        (self.responses.iter().collect(), StoppingWorker(Some(self.thread)))
    }
}

/// A worker that its thread is stopping in the background, while the caller does other work.
#[derive(Default)]
pub struct StoppingWorker(Option<JoinHandle<Overhead>>);

impl StoppingWorker {
    /// Waits until the worker has stopped, and returns its CPU time and peak memory.
    pub fn overhead(self) -> Overhead {
        // Joining fails only after a panic, which the panic hook has already reported.
        self.0.and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}
