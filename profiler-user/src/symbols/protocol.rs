//! What the profiler and its worker say to each other over their socket.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::process::Stamp;
use crate::profile::{Function, Interner, Line, Segment, Unnamed};

const MAX_MESSAGE_BYTES: u32 = 256 << 20;

/// Comes with descriptors that point at the file and at its process's root, as far as there are any.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Question {
    /// The same for each question about one file.
    pub key: usize,
    /// Do not use what was parsed for earlier questions.
    pub afresh: bool,
    pub path: Vec<u8>,
    pub stamp: Stamp,
    /// What is known already. It is all that there is of a file in a stored profile.
    pub build_id: String,
    pub segments: Vec<Segment>,
    pub debug_dirs: Vec<Vec<u8>>,
    /// Leave DWARF alone.
    pub names_only: bool,
    pub file_offsets: Vec<u64>,
}

pub type Reply = Result<Answer, Unnamed>;

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub build_id: String,
    pub segments: Vec<Segment>,
    /// For each offset, its frames, innermost first.
    pub frames: Vec<Vec<Frame>>,
    /// The build ids of debug files that would help, and were not found.
    pub wanted: Vec<String>,
    /// Whether debug info was left unread for lack of time or memory.
    pub over_budget: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Frame {
    pub name: String,
    pub full_name: String,
    pub file: String,
    pub line: u32,
}

impl Frame {
    pub fn into_line(self, functions: &mut Interner<Function>) -> Line {
        let Self { name, full_name, file, line } = self;
        Line { function: functions.intern(Function { name, full_name, file }), number: line }
    }
}

pub fn send(
    mut socket: &UnixStream,
    message: &impl Serialize,
    fds: &[BorrowedFd],
) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(fds));
    let length = u32::try_from(body.len()).map_err(io::Error::other)?.to_ne_bytes();
    rustix::io::retry_on_intr(|| {
        sendmsg(socket, &[IoSlice::new(&length)], &mut attached, SendFlags::NOSIGNAL)
    })?;
    socket.write_all(&body)
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let mut length = [0; 4];
    let flags = RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC;
    let received = rustix::io::retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut length)], &mut attached, flags)
    })?;
    let length = u32::from_ne_bytes(length);
    if received.bytes < 4 || length > MAX_MESSAGE_BYTES {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut fds = Vec::new();
    for message in attached.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    let mut body = vec![0; length as usize];
    socket.read_exact(&mut body)?;
    Ok((postcard::from_bytes(&body).map_err(io::Error::other)?, fds))
}
