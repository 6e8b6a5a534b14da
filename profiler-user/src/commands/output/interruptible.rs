//! Writers that a signal can cut short.

use std::io::{self, Write};
use std::os::fd::BorrowedFd;

use bpfprof_linux::os::signals;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;

fn cut_short() -> io::Error {
    io::Error::other("a signal cut it short")
}

/// A writer that starts to fail shortly after a signal has asked bpfprof to exit.
pub struct InterruptibleWriter<W>(pub W);

impl<W: Write> Write for InterruptibleWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if signals::is_past_grace_period() { Err(cut_short()) } else { self.0.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// A pipe or a terminal, whose reader may have stalled. A signal ends the wait for it.
pub struct Stream<'a> {
    fd: BorrowedFd<'a>,
    /// This many bytes can be written without blocking, once `poll` says that any can.
    at_once: usize,
}

impl<'a> Stream<'a> {
    pub fn new(fd: BorrowedFd<'a>) -> Self {
        let is_file =
            fstat(fd).is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_file());
        Self { fd, at_once: if is_file { usize::MAX } else { libc::PIPE_BUF } }
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The interval is a small constant, so it always converts.
        let wait = signals::POLL_INTERVAL.try_into().ok();
        while let Ok(0) | Err(Errno::INTR) =
            poll(&mut [PollFd::new(&self.fd, PollFlags::OUT)], wait.as_ref())
        {
            if signals::is_past_grace_period() {
                return Err(cut_short());
            }
        }
        Ok(rustix::io::write(self.fd, &bytes[..bytes.len().min(self.at_once)])?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
