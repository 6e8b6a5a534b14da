//! Sends the requests of one interval, and keeps account of those that the server still lacks.

use std::collections::VecDeque;
use std::io::Read;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bpfprof_linux::os::threads;

use super::exporter::{Exporter, Refusal, Request, SendError, Setback};

/// A host with hundreds of services could not keep up with a distant server, one request after another.
pub const MAX_CONNECTIONS: usize = 8;
const REQUESTS_FOR_A_CONNECTION: usize = 4;
/// A rate-limited request of at most this size is retried whole, since every server's burst limit admits it.
const SURELY_SMALL_BYTES: usize = 16 << 10;
const MAX_REQUEST_BYTES: u64 = 1 << 30;

pub struct Delivery {
    exporter: Arc<dyn Exporter>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Arc<Request>>,
    on_their_way: Vec<Arc<Request>>,
    setback: Option<Setback>,
    refusals: Vec<Refusal>,
    is_file_outdated: bool,
}

impl Delivery {
    /// A file of the spool has one or more requests, each gzipped by itself.
    pub fn of_file(exporter: Arc<dyn Exporter>, mut file: &[u8]) -> Result<Arc<Self>> {
        let mut state = State::default();
        while !file.is_empty() {
            let (before, mut plain) = (file, Vec::new());
            let decoder = flate2::bufread::GzDecoder::new(&mut file);
            decoder.take(MAX_REQUEST_BYTES).read_to_end(&mut plain)?;
            let gzipped = &before[..before.len() - file.len()];
            let request = |part| match part == plain {
                true => Request { plain: part, gzipped: gzipped.into() },
                false => Request::new(part),
            };
            state.waiting.extend(exporter.divide(&plain)?.into_iter().map(request).map(Arc::new));
        }
        Ok(Arc::new(Self { exporter, state: Mutex::new(state) }))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the file for what is still to be sent, if that has changed since the last call.
    pub fn take_changed_file(&self) -> Option<Vec<u8>> {
        let mut state = self.lock();
        std::mem::take(&mut state.is_file_outdated).then_some(())?;
        let requests = state.on_their_way.iter().chain(&state.waiting);
        Some(requests.flat_map(|request| &request.gzipped).copied().collect())
    }

    /// Sends until nothing is left, and returns why any requests were dropped; or until there is a setback.
    pub fn attempt(self: &Arc<Self>) -> Result<Vec<Refusal>, Setback> {
        // The first request goes alone, since the server may be down.
        if self.send_next() {
            let connections = self.lock().waiting.len() / REQUESTS_FOR_A_CONNECTION;
            let start = |_| {
                let own = self.clone();
                threads::spawn("push-more", move || while own.send_next() {}).ok()
            };
            let others = Vec::from_iter((1..connections.min(MAX_CONNECTIONS)).filter_map(start));
            while self.send_next() {}
            // Joining fails only after a panic, which the panic hook has already reported.
            others.into_iter().for_each(|thread| drop(thread.join()));
        }
        let mut state = self.lock();
        state.setback.take().map_or_else(|| Ok(std::mem::take(&mut state.refusals)), Err)
    }

    /// Returns whether to go on.
    fn send_next(&self) -> bool {
        let mut state = self.lock();
        let can_send = state.setback.is_none();
        let Some(request) = state.waiting.pop_front_if(|_| can_send) else { return false };
        state.on_their_way.push(request.clone());
        drop(state);

        let halves = || {
            Some(Vec::from(self.exporter.halve(&request.plain)?.map(Request::new).map(Arc::new)))
        };
        let (again, setback, refusal) = match self.exporter.send(&request) {
            Ok(()) => (Vec::new(), None, None),
            Err(SendError::RateLimited(setback)) if request.plain.len() > SURELY_SMALL_BYTES => {
                (halves().unwrap_or(vec![request.clone()]), Some(setback), None)
            }
            Err(SendError::Transient(setback) | SendError::RateLimited(setback)) => {
                (vec![request.clone()], Some(setback), None)
            }
            Err(SendError::TooLarge(refusal)) => {
                halves().map_or((Vec::new(), None, Some(refusal)), |both| (both, None, None))
            }
            Err(SendError::Refused(refusal)) => (Vec::new(), None, Some(refusal)),
        };

        let mut state = self.lock();
        state.on_their_way.retain(|other| !Arc::ptr_eq(other, &request));
        state.is_file_outdated |= again.len() != 1;
        again.into_iter().rev().for_each(|request| state.waiting.push_front(request));
        state.refusals.extend(refusal);
        state.setback = state.setback.take().or(setback);
        state.setback.is_none()
    }
}
