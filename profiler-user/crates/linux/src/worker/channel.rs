//! Length-prefixed messages over Unix sockets, with file descriptors attached.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// The size of the receive buffer. Most messages fit in it, and so take one system call to read.
const BUFFER_BYTES: usize = 16 << 10;
/// A message starts with its length, which includes these bytes.
const LENGTH_BYTES: usize = size_of::<u32>();

/// One end of a connection on which requests and responses alternate. Each direction has its own
/// socket, because on a shared socket the kernel also wakes the caller when its request is read.
pub struct Channel {
    incoming: Arc<UnixStream>,
    outgoing: Arc<UnixStream>,
    buffer: Vec<u8>,
}

impl Channel {
    /// Returns the profiler's end, and the standard input and output to give to the worker.
    pub fn open(timeout: Duration) -> io::Result<(Self, [OwnedFd; 2])> {
        let ((outgoing, input), (incoming, output)) = (UnixStream::pair()?, UnixStream::pair()?);
        incoming.set_read_timeout(Some(timeout))?;
        outgoing.set_write_timeout(Some(timeout))?;
        Ok((Self::new(incoming, outgoing), [input.into(), output.into()]))
    }

    /// The worker's end of a channel that [`Self::open`] made.
    pub fn on_standard_streams() -> io::Result<Self> {
        let socket = |fd: BorrowedFd| fd.try_clone_to_owned().map(UnixStream::from);
        Ok(Self::new(socket(io::stdin().as_fd())?, socket(io::stdout().as_fd())?))
    }

    fn new(incoming: UnixStream, outgoing: UnixStream) -> Self {
        Self { incoming: incoming.into(), outgoing: outgoing.into(), buffer: vec![0; BUFFER_BYTES] }
    }

    /// Uses one socket for both directions, which is good enough where messages are few.
    pub fn on_socket(socket: UnixStream) -> Self {
        let socket = Arc::new(socket);
        Self { incoming: socket.clone(), outgoing: socket, buffer: vec![0; BUFFER_BYTES] }
    }

    /// Returns whether a message arrives, or the peer closes its end, before the timeout.
    pub fn is_readable_within(&self, timeout: Duration) -> bool {
        let mut incoming = [PollFd::new(&self.incoming, PollFlags::IN)];
        timeout.try_into().is_ok_and(|timeout| poll(&mut incoming, Some(&timeout)) == Ok(1))
    }

    pub fn send(&mut self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        let mut bytes =
            postcard::to_extend(message, vec![0; LENGTH_BYTES]).map_err(io::Error::other)?;
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        bytes[..LENGTH_BYTES].copy_from_slice(&length.to_ne_bytes());
        let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut attached = SendAncillaryBuffer::new(&mut control_buffer);
        attached.push(SendAncillaryMessage::ScmRights(fds));
        let sent = rustix::io::retry_on_intr(|| {
            sendmsg(&self.outgoing, &[IoSlice::new(&bytes)], &mut attached, SendFlags::NOSIGNAL)
        })?;
        (&*self.outgoing).write_all(&bytes[sent..])
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut attached = RecvAncillaryBuffer::new(&mut control_buffer);
        let received = rustix::io::retry_on_intr(|| {
            let into = &mut [IoSliceMut::new(&mut self.buffer)];
            recvmsg(&self.incoming, into, &mut attached, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut fds = Vec::new();
        for message in attached.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        let mut bytes = self.buffer[..received.bytes].to_vec();
        let length = bytes.first_chunk().map(|prefix| u32::from_ne_bytes(*prefix) as usize);
        let length = length.filter(|length| (bytes.len()..=MAX_MESSAGE_BYTES).contains(length));
        bytes.resize(length.ok_or(io::ErrorKind::UnexpectedEof)?, 0);
        (&*self.incoming).read_exact(&mut bytes[received.bytes..])?;
        Ok((postcard::from_bytes(&bytes[LENGTH_BYTES..]).map_err(io::Error::other)?, fds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn both_ends() -> (Channel, Channel) {
        let (profiler, [input, output]) = Channel::open(Duration::from_secs(20)).unwrap();
        (profiler, Channel::new(input.into(), output.into()))
    }

    #[test]
    fn messages_of_every_size_arrive_whole_with_their_descriptors() {
        let (mut profiler, mut worker) = both_ends();
        let echo = std::thread::spawn(move || {
            while let Ok((text, fds)) = worker.receive::<String>() {
                worker.send(&(text, fds.len()), &[]).unwrap();
            }
        });
        for length in (BUFFER_BYTES - 8..BUFFER_BYTES + 2).chain([0, 4 << 20]) {
            let text = "x".repeat(length);
            profiler.send(&text, &[io::stdin().as_fd()]).unwrap();
            assert!(profiler.receive::<(String, usize)>().unwrap().0 == (text, 1), "{length}");
        }
        drop(profiler);
        echo.join().unwrap();
    }

    #[test]
    fn a_malformed_message_is_rejected() {
        for bytes in [&[1, 2][..], &[0; 4], &[0xff; 8], &[5, 0, 0, 0, 1, 1]] {
            let (mut profiler, worker) = both_ends();
            (&*worker.outgoing).write_all(bytes).unwrap();
            let error = profiler.receive::<u8>().unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof, "{bytes:?}");
        }
    }
}
