//! Opens files for a worker, which can open none itself. Each request to a worker comes with an
//! [`Opener`] that says which files that request may have.
//!
//! The broker is a thread of ours, one for each worker process. If it hangs in a file system, so does
//! its worker, which is then replaced along with it.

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

type Opened = Result<File, Unnamed>;
type OpenEncoded = dyn Fn(&[u8]) -> Opened + Send + Sync;

#[derive(Clone)]
pub struct Opener(Arc<OpenEncoded>);

impl Opener {
    /// `open` gets what the worker passed to [`open`], and must trust none of it.
    pub fn new<Wanted: DeserializeOwned>(
        open: impl Fn(Wanted) -> Opened + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |bytes| open(postcard::from_bytes(bytes).or(Err(Unnamed::Denied))?)))
    }
}

pub struct Broker(Arc<Mutex<Option<Opener>>>);

impl Broker {
    /// Also returns the worker's end. The thread ends when that is closed.
    pub fn start() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (mut channel, current) = (Channel::on(ours), Arc::<Mutex<Option<Opener>>>::default());
        let broker = Self(current.clone());
        threads::spawn_expendable("broker", move || {
            super::take_short_turns();
            while let Ok((wanted, _)) = channel.receive::<ByteBuf>() {
                let opener = current.lock().unwrap_or_else(PoisonError::into_inner).clone();
                let opened = opener.map_or(Err(Unnamed::Denied), |opener| opener.0(&wanted));
                let files = Vec::from_iter(opened.iter().map(AsFd::as_fd));
                if channel.send(&opened.as_ref().err(), &files).is_err() {
                    break;
                }
            }
        })?;
        Ok((broker, theirs.into()))
    }

    /// With `None`, every file is refused.
    pub fn open_with(&self, opener: Option<Opener>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = opener;
    }
}

thread_local!(static TO_BROKER: RefCell<Option<Channel>> = const { RefCell::new(None) });

pub(super) fn connect(socket: OwnedFd) {
    TO_BROKER.set(Some(Channel::on(socket.into())));
}

/// In a worker, asks for a file that the present request needs.
pub fn open(wanted: &impl Serialize) -> Opened {
    let exchange = |channel: &mut Option<Channel>| {
        let channel = channel.as_mut()?;
        channel.send(&ByteBuf::from(postcard::to_stdvec(wanted).ok()?), &[]).ok()?;
        channel.receive::<Option<Unnamed>>().ok()
    };
    match TO_BROKER.with_borrow_mut(exchange) {
        Some((Some(reason), _)) => Err(reason),
        // The kernel drops a descriptor that the receiver has no room for.
        Some((None, mut files)) => files.pop().map(File::from).ok_or(Unnamed::OpenFileLimit),
        None => Err(Unnamed::FileGone),
    }
}
