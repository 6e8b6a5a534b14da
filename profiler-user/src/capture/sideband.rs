//! Perf's records of mappings, execs, forks and exits, from a dummy event on one CPU.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use bpfprof_profile::text::until_nul;
use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::{self as sys, perf_event_mmap_page};

use super::event::{Event, FileKey, Mapping};
use super::perf::{self, PerfEvent};

/// Within `perf_event_mlock_kb`, and room for the records of some 300 new processes.
const BUFFER_BYTES: usize = 256 << 10;
/// A mapping's record with the longest path.
const LARGEST_RECORD: u64 = 4096 + 128;

pub struct Sideband {
    pub event: PerfEvent,
    /// A page of positions, and then the ring.
    memory: MmapRaw,
    last_time: u64,
    /// Whether a loss that the next record may report has been passed on already.
    loss_foreseen: bool,
    record: Vec<u8>,
}

impl Sideband {
    pub fn open(cpu: u32) -> io::Result<Self> {
        let mut attributes =
            perf::attributes(sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_DUMMY.into());
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_task(1);
        attributes.set_ksymbol(1);
        // Each record then ends with its time, on the clock that the BPF program reads.
        attributes.set_sample_id_all(1);
        attributes.sample_type = sys::PERF_SAMPLE_TIME as u64;
        attributes.set_use_clockid(1);
        attributes.clockid = libc::CLOCK_MONOTONIC;
        // A file must be opened before its process ends, so the first byte wakes us.
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = 1;
        let last_time = super::now();
        let event = PerfEvent::open(attributes, cpu)?;
        let length = rustix::param::page_size() + BUFFER_BYTES;
        let memory = MmapOptions::new().len(length).map_raw(event.as_fd().as_raw_fd())?;
        Ok(Self { event, memory, last_time, loss_foreseen: false, record: Vec::new() })
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is that of an aligned word of the first page, which lives as long as we do.
        unsafe { AtomicU64::from_ptr(self.memory.as_mut_ptr().add(offset).cast()) }
    }

    fn head(&self) -> &AtomicU64 {
        self.position(std::mem::offset_of!(perf_event_mmap_page, data_head))
    }

    fn tail(&self) -> &AtomicU64 {
        self.position(std::mem::offset_of!(perf_event_mmap_page, data_tail))
    }

    /// Copies `length` unread bytes at `position` into `self.record`.
    fn copy(&mut self, position: u64, length: usize) {
        let start = position as usize % BUFFER_BYTES;
        let first = length.min(BUFFER_BYTES - start);
        self.record.clear();
        for (start, length) in [(start, first), (0, length - first)] {
            let offset = self.memory.len() - BUFFER_BYTES + start;
            // SAFETY: the range is within the ring, and the kernel leaves unread bytes alone.
            let part =
                unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(offset), length) };
            self.record.extend_from_slice(part);
        }
    }

    pub fn drain(&mut self, take: &mut impl FnMut(u64, Event)) {
        let (head, mut tail) =
            (self.head().load(Ordering::Acquire), self.tail().load(Ordering::Relaxed));
        // The kernel reports a loss only with its next record, which may be long in coming.
        let overflowed = head - tail + LARGEST_RECORD > BUFFER_BYTES as u64;
        while tail < head {
            self.copy(tail, 8);
            let length = usize::from(u16::from_ne_bytes([self.record[6], self.record[7]])).max(8);
            self.copy(tail, length);
            tail += length as u64;
            self.tail().store(tail, Ordering::Release);
            let is_foreseen = std::mem::take(&mut self.loss_foreseen);
            match parse(&self.record) {
                Some((_, Event::RecordsLost)) if is_foreseen => {}
                Some((_, Event::RecordsLost)) => take(self.last_time, Event::RecordsLost),
                Some((time, event)) => {
                    self.last_time = time;
                    take(time, event);
                }
                None => {}
            }
        }
        if overflowed {
            self.loss_foreseen = true;
            take(self.last_time, Event::RecordsLost);
        }
    }
}

/// `None` for a record that tells us nothing.
fn parse(record: &[u8]) -> Option<(u64, Event)> {
    let (body, time) = record.split_last_chunk::<8>()?;
    let half = |offset: usize| Some(u16::from_ne_bytes(*body.get(offset..)?.first_chunk()?));
    let word = |offset: usize| Some(u32::from_ne_bytes(*body.get(offset..)?.first_chunk()?));
    let long = |offset: usize| Some(u64::from_ne_bytes(*body.get(offset..)?.first_chunk()?));
    // Outside our pid namespace a pid is 0, and after its exit -1.
    let pid = word(8).filter(|pid| (1..u32::MAX).contains(pid));
    let event = match word(0)? {
        sys::PERF_RECORD_MMAP2 => {
            let path = body.get(72..)?.split(|byte| *byte == 0).next()?;
            let file = FileKey::new(word(40)?, word(44)?, long(48)?, path);
            let (start, file_offset) = (long(16)?, long(32)?);
            let mapping = Mapping {
                start,
                end: start.checked_add(long(24)?)?,
                file_offset,
                file,
                generation: long(56)? as u32,
            };
            Event::Mapped { pid: pid?, tid: word(12)?, mapping }
        }
        sys::PERF_RECORD_COMM if u32::from(half(4)?) & sys::PERF_RECORD_MISC_COMM_EXEC != 0 => {
            Event::Exec { pid: pid? }
        }
        sys::PERF_RECORD_FORK if pid == word(16) => Event::Fork { pid: pid?, parent: word(12)? },
        sys::PERF_RECORD_EXIT => Event::ThreadExit { pid: pid? },
        sys::PERF_RECORD_LOST => Event::RecordsLost,
        sys::PERF_RECORD_KSYMBOL => {
            let went = u32::from(half(22)?) & sys::PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER != 0;
            let name = Some(until_nul(body.get(24..)?)).filter(|_| !went);
            Event::KernelCode { start: long(8)?, length: word(16)?.into(), name }
        }
        _ => return None,
    };
    Some((u64::from_ne_bytes(*time), event))
}
