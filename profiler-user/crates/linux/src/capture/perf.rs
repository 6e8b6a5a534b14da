//! A perf event's descriptor.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use perf_event_open_sys::ioctls;

use super::event_time::EventTimes;

pub struct PerfEvent(OwnedFd);

pub fn attributes(kind: u32, config: u64) -> perf_event_attr {
    let mut attributes = perf_event_attr {
        size: size_of::<perf_event_attr>() as u32,
        type_: kind,
        config,
        read_format: (sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING)
            .into(),
        // Records then have their times on the clock that the BPF program reads.
        clockid: libc::CLOCK_MONOTONIC,
        ..Default::default()
    };
    attributes.set_use_clockid(1);
    attributes
}

pub fn with_config(mut attributes: perf_event_attr, config: [u64; 3]) -> perf_event_attr {
    [attributes.config, attributes.__bindgen_anon_3.config1, attributes.__bindgen_anon_4.config2] =
        config;
    attributes
}

fn checked(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

impl PerfEvent {
    /// An event for whatever runs on `cpu`.
    pub fn open(attributes: perf_event_attr, cpu: u32) -> io::Result<Self> {
        Self::open_with(attributes, -1, cpu as i32)
    }

    pub fn open_for_task(attributes: perf_event_attr, tid: u32) -> io::Result<Self> {
        Self::open_with(attributes, tid as i32, -1)
    }

    fn open_with(mut attributes: perf_event_attr, tid: i32, cpu: i32) -> io::Result<Self> {
        let flags = sys::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: the attributes are initialised, and their `size` is their size.
        let fd =
            unsafe { perf_event_open_sys::perf_event_open(&mut attributes, tid, cpu, -1, flags) };
        // SAFETY: the descriptor is new, so nothing else owns it.
        checked(fd).map(|fd| Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    pub fn run_on_each_sample(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: both descriptors are open.
        checked(unsafe { ioctls::SET_BPF(self.0.as_raw_fd(), program.as_raw_fd() as u32) })
            .map(drop)
    }

    /// Has this event's records written to the buffer of `other`, which is on the same CPU.
    pub fn write_records_to(&self, other: &Self) -> io::Result<()> {
        // SAFETY: both descriptors are open.
        checked(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), other.0.as_raw_fd()) }).map(drop)
    }

    /// Has no effect if the event's CPU has gone offline.
    pub fn set_enabled(&self, on: bool) {
        let request = if on { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: the descriptor is open.
        unsafe { request(self.0.as_raw_fd(), 0) };
    }

    pub fn read(&self) -> EventTimes {
        let mut values = [0u64; 3];
        // An event in error reads as empty, which leaves the zeros.
        let _ = rustix::io::read(&self.0, bytemuck::bytes_of_mut(&mut values));
        let [count, enabled, running] = values;
        EventTimes { count, enabled, running, throttled: 0 }
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
