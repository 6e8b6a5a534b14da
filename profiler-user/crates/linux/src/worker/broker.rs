//! Opens files on behalf of a worker, whose sandbox lets it open none itself. Each request to a
//! worker comes with an [`Opener`], which decides which files the worker may open for that request.
//!
//! Each worker process has its own broker thread in the profiler. If the broker hangs in a file
//! system, the worker times out, and both are replaced.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};

use bpfprof_profile::Unnamed;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use super::channel::Channel;
use crate::os::threads;

type OpenResult = Result<File, Unnamed>;
/// Opens the file that a serialized request names.
type OpenFn = dyn Fn(&[u8]) -> OpenResult + Send + Sync;

/// The policy that turns a worker's request for a file into an open file, or refuses it.
#[derive(Clone)]
pub struct Opener(Arc<OpenFn>);

impl Opener {
    /// `open` receives the value that the worker passed to [`open`], and must treat it as untrusted.
    pub fn new<Request: DeserializeOwned>(
        open: impl Fn(Request) -> OpenResult + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |bytes| open(postcard::from_bytes(bytes).or(Err(Unnamed::Denied))?)))
    }
}

/// A handle to a broker thread. It holds the opener of the request that is in progress.
pub struct Broker(Arc<Mutex<Option<Opener>>>);

impl Broker {
    /// Starts the thread, and returns it with the worker's end of its socket. The thread exits when
    /// the worker closes that socket.
    pub fn start() -> io::Result<(Self, OwnedFd)> {
        let (broker_end, worker_end) = UnixStream::pair()?;
        let (mut channel, current) =
            (Channel::on_socket(broker_end), Arc::<Mutex<Option<Opener>>>::default());
        let broker = Self(current.clone());
        threads::spawn_detached("broker", move || {
            super::use_short_time_slice();
            while let Ok((request, _)) = channel.receive::<ByteBuf>() {
                let opener = current.lock().unwrap_or_else(PoisonError::into_inner).clone();
                let opened = opener.map_or(Err(Unnamed::Denied), |opener| opener.0(&request));
                let files = Vec::from_iter(opened.iter().map(AsFd::as_fd));
                if channel.send(&opened.as_ref().err(), &files).is_err() {
                    break;
                }
            }
        })?;
        Ok((broker, worker_end.into()))
    }

    /// Sets the opener for the next request. With `None`, every file is refused.
    pub fn set_opener(&self, opener: Option<Opener>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = opener;
    }
}

thread_local!(static TO_BROKER: RefCell<Option<Channel>> = const { RefCell::new(None) });

pub(super) fn connect(socket: OwnedFd) {
    TO_BROKER.set(Some(Channel::on_socket(socket.into())));
}

/// In a worker process, asks the broker to open a file for the request that is in progress.
pub fn open(request: &impl Serialize) -> OpenResult {
    let round_trip = |channel: &mut Option<Channel>| {
        let channel = channel.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let bytes = postcard::to_stdvec(request).map_err(io::Error::other)?;
        channel.send(&ByteBuf::from(bytes), &[])?;
        channel.receive::<Option<Unnamed>>()
    };
    match TO_BROKER.with_borrow_mut(round_trip) {
        Ok((Some(reason), _)) => Err(reason),
        // The kernel drops a descriptor that the receiver has no room for.
        Ok((None, mut files)) => files.pop().map(File::from).ok_or(Unnamed::OpenFileLimit),
        Err(_) => Err(Unnamed::FileGone),
    }
}
