//! The events and buffers of one CPU.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use bpfprof_profile::Rate;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::event_time::EventTimes;
use super::perf::PerfEvent;
use super::records::{Record, RecordParser};
use super::rings::Ring;
use super::sideband::{Sideband, SidebandRecord};
use super::{Counter, Program};
use crate::os::clock;

pub struct Cpu {
    number: u32,
    /// A CPU that is not sampled has no ring. It still has side-band records, because a sampled
    /// process may map its files there.
    ring: Option<(Ring, ReadinessTask)>,
    sideband: Option<(Sideband, ReadinessTask)>,
    sampler: Option<PerfEvent>,
    parser: RecordParser,
    /// The totals of the events that this CPU had before it last went offline.
    earlier: EventTimes,
    nanoseconds_enabled: u64,
}

impl Cpu {
    pub fn new(number: u32, ring: Option<Ring>, wake: &Arc<Notify>) -> Result<Self> {
        let ring = ring
            .map(|ring| ReadinessTask::new(ring.as_fd(), wake).map(|waker| (ring, waker)))
            .transpose()?;
        Ok(Self {
            number,
            ring,
            sideband: None,
            sampler: None,
            parser: RecordParser::default(),
            earlier: EventTimes::default(),
            nanoseconds_enabled: 0,
        })
    }

    /// Opens the CPU's perf events. They stop for good when it goes offline, so a CPU that comes back
    /// needs new ones.
    pub fn open_events(
        &mut self,
        event: Option<&Counter>,
        rate: Rate,
        program: &Program,
        wake: &Arc<Notify>,
    ) -> Result<()> {
        (self.earlier, self.nanoseconds_enabled) = (self.event_times(), 0);
        (self.sideband, self.sampler) = (None, None);
        let sideband =
            Sideband::open(self.number).map_err(|error| Counter::CLOCK.explain(error))?;
        let waker = ReadinessTask::new(sideband.event.as_fd(), wake)?;
        if let Some((event, program)) = event.zip(program.sampler()) {
            let (sampler, _) =
                event.open(rate, self.number).map_err(|error| event.explain(error))?;
            sampler.run_on_each_sample(program).context("cannot attach the BPF program")?;
            sampler
                .write_records_to(&sideband.event)
                .context("cannot get the event's throttle records")?;
            self.sampler = Some(sampler);
        }
        self.sideband = Some((sideband, waker));
        Ok(())
    }

    /// Whether the events have run since the last call.
    pub fn is_alive(&mut self) -> bool {
        let enabled =
            self.sideband.as_ref().map_or(0, |(sideband, _)| sideband.event.read().enabled);
        std::mem::replace(&mut self.nanoseconds_enabled, enabled) < enabled
    }

    pub fn has_ring(&self) -> bool {
        self.ring.is_some()
    }

    pub fn close_ring(&mut self) {
        self.ring = None;
    }

    pub fn set_sampling(&mut self, on: bool) {
        self.sampler.iter().for_each(|sampler| sampler.set_enabled(on));
        if let Some((sideband, _)) = &mut self.sideband {
            sideband.throttling.end(clock::now());
        }
    }

    pub fn event_times(&self) -> EventTimes {
        let throttled =
            self.sideband.as_ref().map_or(0, |(sideband, _)| sideband.throttling.nanoseconds());
        let times = self.sampler.as_ref().map(PerfEvent::read).unwrap_or_default();
        self.earlier + EventTimes { throttled, ..times }
    }

    pub fn drain_sideband(&mut self, take: &mut impl FnMut(u64, SidebandRecord)) {
        if let Some((sideband, _)) = &mut self.sideband {
            sideband.drain(take);
        }
    }

    /// Reads the BPF program's records. It stops after `ring_bytes`, because a ring that fills as fast as it
    /// is read would otherwise hold us for ever.
    pub fn drain_ring(&mut self, ring_bytes: u32, take: &mut impl FnMut(u64, Record)) {
        let mut left = ring_bytes as usize;
        while left > 0
            && let Some(record) = self.ring.as_mut().and_then(|(ring, _)| ring.next())
        {
            left = left.saturating_sub(record.len());
            if let Some((time, record)) = self.parser.parse(self.number, &record) {
                take(time, record);
            }
        }
    }
}

/// A task that signals a `Notify` each time that a buffer becomes readable, until this is dropped.
struct ReadinessTask(JoinHandle<()>);

impl ReadinessTask {
    fn new(buffer: BorrowedFd, wake: &Arc<Notify>) -> Result<Self> {
        let buffer = buffer.try_clone_to_owned().map_err(|error| Counter::CLOCK.explain(error))?;
        // SAFETY: the descriptor is owned by what is registered, so it stays open and the same.
        let buffer = unsafe { AsyncFd::register_with_interest(buffer, Interest::READABLE) }?;
        let wake = wake.clone();
        Ok(Self(tokio::spawn(async move {
            while let Ok(mut readable) = buffer.readable().await {
                if readable.ready().is_read_closed() {
                    break;
                }
                readable.clear_ready();
                wake.notify_one();
            }
        })))
    }
}

impl Drop for ReadinessTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}
