//! Reads perf's side-band records of mappings, execs, forks and exits, from a dummy event on one CPU.
//! The records that say when that CPU's sampling event was throttled come through the same buffer.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use bpfprof_pipeline::{Event, FileKey, Mapping};
use bpfprof_profile::text::until_nul;
use byteorder::NativeEndian;
use linux_perf_event_reader::{
    Endianness, EventRecord, Mmap2FileId, PerfEventAttr, PerfEventHeader, RawData, RawEventRecord,
    RecordParseInfo, RecordType,
};
use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::{self as sys, perf_event_mmap_page};

use super::perf::{self, PerfEvent};
use crate::os::clock;

/// This is within the default `perf_event_mlock_kb`, and holds the records of some 300 new processes.
const BUFFER_BYTES: usize = 256 << 10;
/// The size of the record of a mapping that has the longest possible path.
const LARGEST_RECORD: u64 = 4096 + 128;

/// What one of perf's records says. Only events go on to the pipeline.
pub enum SidebandRecord {
    Event(Event),
    /// A thread of this process has exited, perhaps its last.
    ThreadExit {
        pid: u32,
    },
}

pub struct Sideband {
    pub event: PerfEvent,
    /// The event's control page, and then its ring buffer.
    memory: MmapRaw,
    last_time: u64,
    /// Whether we have already reported a loss that the kernel's next record may announce.
    has_reported_loss: bool,
    parse_info: RecordParseInfo,
    pub throttling: Throttling,
}

/// Adds up the time for which the sampling event was throttled.
#[derive(Default)]
pub struct Throttling {
    since: Option<u64>,
    ended_nanoseconds: u64,
}

impl Throttling {
    pub fn begin(&mut self, time: u64) {
        // Two beginnings in a row mean that the end between them was lost, and its time is unknown.
        self.since = Some(time);
    }

    pub fn end(&mut self, time: u64) {
        self.ended_nanoseconds += self.since.take().map_or(0, |since| time.saturating_sub(since));
    }

    /// The total of the intervals that have ended.
    pub fn nanoseconds(&self) -> u64 {
        self.ended_nanoseconds
    }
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
        // Each record then ends with its time.
        attributes.set_sample_id_all(1);
        attributes.sample_type = sys::PERF_SAMPLE_TIME as u64;
        // A file must be opened before its process ends, so the first byte wakes us.
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = 1;
        let last_time = clock::now();
        // SAFETY: the attributes are a C struct of integers, and all their bytes are initialized.
        let bytes = unsafe {
            std::slice::from_raw_parts(
                (&raw const attributes).cast::<u8>(),
                size_of_val(&attributes),
            )
        };
        let (parsed, _) = PerfEventAttr::parse::<_, NativeEndian>(bytes)?;
        let parse_info = RecordParseInfo::new(&parsed, Endianness::NATIVE);
        let event = PerfEvent::open(attributes, cpu)?;
        let length = rustix::param::page_size() + BUFFER_BYTES;
        let memory = MmapOptions::new().len(length).map_raw(event.as_fd().as_raw_fd())?;
        Ok(Self {
            event,
            memory,
            last_time,
            has_reported_loss: false,
            parse_info,
            throttling: Throttling::default(),
        })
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

    /// Returns the unread bytes at `position`, which may wrap around the end of the ring.
    fn unread(&self, position: u64, length: usize) -> RawData<'_> {
        let start = position as usize % BUFFER_BYTES;
        let before_end = length.min(BUFFER_BYTES - start);
        let [first, second] =
            [(start, before_end), (0, length - before_end)].map(|(start, length)| {
                let offset = self.memory.len() - BUFFER_BYTES + start;
                // SAFETY: the range is within the ring, and the kernel leaves unread bytes alone.
                unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(offset), length) }
            });
        if second.is_empty() { RawData::Single(first) } else { RawData::Split(first, second) }
    }

    pub fn drain(&mut self, take: &mut impl FnMut(u64, SidebandRecord)) {
        const HEADER_BYTES: usize = PerfEventHeader::STRUCT_SIZE;
        let (head, mut tail) =
            (self.head().load(Ordering::Acquire), self.tail().load(Ordering::Relaxed));
        // The kernel reports a loss only with its next record, which may be long in coming.
        let may_have_overflowed = head - tail + LARGEST_RECORD > BUFFER_BYTES as u64;
        while tail < head
            && let Ok(header) = PerfEventHeader::parse::<_, NativeEndian>(
                &*self.unread(tail, HEADER_BYTES).as_slice(),
            )
        {
            let body_bytes = usize::from(header.size).saturating_sub(HEADER_BYTES);
            let body = self.unread(tail + HEADER_BYTES as u64, body_bytes);
            let raw =
                RawEventRecord::new(RecordType(header.type_), header.misc, body, self.parse_info);
            // A throttle record is the sampling event's. It starts with its time, and does not end with it.
            let is_throttle =
                [RecordType::THROTTLE, RecordType::UNTHROTTLE].contains(&raw.record_type);
            let throttle_time =
                is_throttle.then(|| { raw.data }.read_u64::<NativeEndian>().unwrap_or(0));
            let parsed = if is_throttle { None } else { raw.timestamp().zip(translate(&raw)) };
            match (throttle_time, raw.record_type) {
                (Some(time), RecordType::THROTTLE) => self.throttling.begin(time),
                (Some(time), _) => self.throttling.end(time),
                (None, _) => {}
            }
            tail += (HEADER_BYTES + body_bytes) as u64;
            self.tail().store(tail, Ordering::Release);
            let has_reported_loss = std::mem::take(&mut self.has_reported_loss);
            match parsed {
                Some((_, SidebandRecord::Event(Event::RecordsLost))) if has_reported_loss => {}
                // The loss began after the last record that arrived, and not when it is announced.
                Some((_, lost @ SidebandRecord::Event(Event::RecordsLost))) => {
                    take(self.last_time, lost)
                }
                Some((time, record)) => {
                    self.last_time = time;
                    take(time, record);
                }
                None => {}
            }
        }
        if may_have_overflowed {
            self.has_reported_loss = true;
            take(self.last_time, SidebandRecord::Event(Event::RecordsLost));
        }
    }
}

/// Returns `None` for a record that is of no use to us, and for a malformed one, which the kernel
/// never writes.
fn translate(raw: &RawEventRecord) -> Option<SidebandRecord> {
    // A pid is 0 outside our pid namespace, and -1 after its process has exited.
    let visible = |pid: i32| (pid > 0).then_some(pid as u32);
    let event = match raw.parse().ok()? {
        EventRecord::Mmap2(mmap) => {
            let Mmap2FileId::InodeAndVersion(id) = mmap.file_id else { return None };
            let mapping = Mapping {
                start: mmap.address,
                end: mmap.address.checked_add(mmap.length)?,
                file_offset: mmap.page_offset,
                file: FileKey::new(id.major, id.minor, id.inode, &mmap.path.as_slice()),
                generation: id.inode_generation as u32,
            };
            Event::Mmap { pid: visible(mmap.pid)?, tid: mmap.tid as u32, mapping }
        }
        EventRecord::Comm(comm) if comm.is_execve => Event::Exec { pid: visible(comm.pid)? },
        EventRecord::Fork(fork) if fork.pid == fork.tid => {
            Event::Fork { pid: visible(fork.pid)?, parent: fork.ppid as u32 }
        }
        EventRecord::Exit(exit) => {
            return Some(SidebandRecord::ThreadExit { pid: visible(exit.pid)? });
        }
        EventRecord::Lost(_) => Event::RecordsLost,
        EventRecord::Raw(RawEventRecord { record_type: RecordType::KSYMBOL, data, .. }) => {
            let (start, length, name) = kernel_code(data)?;
            Event::KernelCode { start, length, name }
        }
        _ => return None,
    };
    Some(SidebandRecord::Event(event))
}

/// Parses the body of a `KSYMBOL` record, which the crate leaves to its caller, into the fields of [`Event::KernelCode`].
pub fn kernel_code(mut data: RawData) -> Option<(u64, u64, Option<String>)> {
    let (start, length) =
        (data.read_u64::<NativeEndian>().ok()?, data.read_u32::<NativeEndian>().ok()?);
    let [_kind, flags] = [(); 2].map(|()| data.read_u16::<NativeEndian>());
    let is_loaded = u32::from(flags.ok()?) & sys::PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER == 0;
    Some((start, length.into(), is_loaded.then(|| until_nul(&data.as_slice()))))
}
