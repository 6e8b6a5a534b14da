//! Messages with descriptors attached.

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
/// Most messages are no longer than this, and take one call to read.
const USUAL_BYTES: usize = 16 << 10;
/// A message starts with its length.
const LENGTH_BYTES: usize = size_of::<u32>();

/// One end of a conversation in which the ends take turns. Each direction has a socket of its own:
/// on a shared one, whoever waits for an answer is also woken when the question has been read.
pub struct Channel {
    incoming: Arc<UnixStream>,
    outgoing: Arc<UnixStream>,
    buffer: Vec<u8>,
}

impl Channel {
    /// Our end, and the standard input and output of the other.
    pub fn open(time_limit: Duration) -> io::Result<(Self, [OwnedFd; 2])> {
        let ((outgoing, input), (incoming, output)) = (UnixStream::pair()?, UnixStream::pair()?);
        incoming.set_read_timeout(Some(time_limit))?;
        outgoing.set_write_timeout(Some(time_limit))?;
        Ok((Self::of(incoming, outgoing), [input.into(), output.into()]))
    }

    pub fn on_standard_streams() -> io::Result<Self> {
        let socket = |fd: BorrowedFd| fd.try_clone_to_owned().map(UnixStream::from);
        Ok(Self::of(socket(io::stdin().as_fd())?, socket(io::stdout().as_fd())?))
    }

    fn of(incoming: UnixStream, outgoing: UnixStream) -> Self {
        Self { incoming: incoming.into(), outgoing: outgoing.into(), buffer: vec![0; USUAL_BYTES] }
    }

    /// With one socket for both directions, where messages are few.
    pub fn on(socket: UnixStream) -> Self {
        let socket = Arc::new(socket);
        Self { incoming: socket.clone(), outgoing: socket, buffer: vec![0; USUAL_BYTES] }
    }

    /// Whether a message, or the other side's end, arrives within this time.
    pub fn is_ready_within(&self, time: Duration) -> bool {
        let mut incoming = [PollFd::new(&self.incoming, PollFlags::IN)];
        poll(&mut incoming, time.try_into().ok().as_ref()) == Ok(1)
    }

    pub fn send(&mut self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        let mut bytes =
            postcard::to_extend(message, vec![0; LENGTH_BYTES]).map_err(io::Error::other)?;
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        bytes[..LENGTH_BYTES].copy_from_slice(&length.to_ne_bytes());
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(fds));
        let sent = rustix::io::retry_on_intr(|| {
            sendmsg(&self.outgoing, &[IoSlice::new(&bytes)], &mut attached, SendFlags::NOSIGNAL)
        })?;
        (&*self.outgoing).write_all(&bytes[sent..])
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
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
        let length = bytes.first_chunk().map(|it| u32::from_ne_bytes(*it) as usize);
        let length = length.filter(|it| (bytes.len()..=MAX_MESSAGE_BYTES).contains(it));
        bytes.resize(length.ok_or(io::ErrorKind::UnexpectedEof)?, 0);
        (&*self.incoming).read_exact(&mut bytes[received.bytes..])?;
        Ok((postcard::from_bytes(&bytes[LENGTH_BYTES..]).map_err(io::Error::other)?, fds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn both_ends() -> (Channel, Channel) {
        let (ours, [input, output]) = Channel::open(Duration::from_secs(20)).unwrap();
        (ours, Channel::of(input.into(), output.into()))
    }

    #[test]
    fn messages_of_every_size_arrive_whole_with_their_descriptors() {
        let (mut ours, mut theirs) = both_ends();
        let echo = std::thread::spawn(move || {
            while let Ok((text, fds)) = theirs.receive::<String>() {
                theirs.send(&(text, fds.len()), &[]).unwrap();
            }
        });
        for length in (USUAL_BYTES - 8..USUAL_BYTES + 2).chain([0, 4 << 20]) {
            let text = "x".repeat(length);
            ours.send(&text, &[io::stdin().as_fd()]).unwrap();
            assert!(ours.receive::<(String, usize)>().unwrap().0 == (text, 1), "{length}");
        }
        drop(ours);
        echo.join().unwrap();
    }

    #[test]
    fn what_is_no_message_is_refused() {
        for bytes in [&[1, 2][..], &[0; 4], &[0xff; 8], &[5, 0, 0, 0, 1, 1]] {
            let (mut ours, theirs) = both_ends();
            (&*theirs.outgoing).write_all(bytes).unwrap();
            let error = ours.receive::<u8>().unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof, "{bytes:?}");
        }
    }
}
