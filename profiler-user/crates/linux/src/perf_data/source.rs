//! A `perf.data` file as an event source. The times of its events count from the first sample.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use bpfprof_pipeline::{Event, EventSource, FileKey, Mapping};
use bpfprof_profile::text::count;
use bpfprof_profile::{Recording, Warning};
use rustc_hash::{FxHashMap, FxHashSet};

use super::records::{Header, KernelMmap, Mmap, Record, Request, Response};
use super::sample;
use super::worker::{DAMAGED, SUBCOMMAND};
use crate::os::limits::Limit;
use crate::os::threads;
use crate::worker::{Worker, WorkerError};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_THREADS: usize = 1 << 22;
/// A time past this, which is ten years, is damaged.
const MAX_NANOSECONDS: u64 = 10 * 365 * 86_400 * 1_000_000_000;

pub struct PerfSource {
    pub header: Header,
    /// A thread has the worker parse the next batch while this one is processed.
    batches: mpsc::Receiver<Result<Response>>,
    batch: Vec<(u64, Record)>,
    /// A thread keeps its name after its exit record, because it may still be sampled.
    names: FxHashMap<u32, [u8; 16]>,
    exited: FxHashSet<u32>,
    /// The time of the first sample on perf's clock, and its period.
    first: Option<(u64, u64)>,
    last_time: u64,
    periods_differ: bool,
    total_period: u64,
    lost_samples: u64,
}

fn call(worker: &mut Worker, request: &Request, fds: &[BorrowedFd]) -> Result<Response> {
    match worker.call(request, fds, None) {
        Ok(Response::Refused(reason)) => bail!(reason),
        Ok(response) => Ok(response),
        Err(WorkerError::CannotStart(_)) => {
            bail!("no worker could be started\n  raise `ulimit -u` and `ulimit -n`")
        }
        Err(_) => bail!(DAMAGED),
    }
}

impl PerfSource {
    pub fn open(file: &File, event: Option<&str>) -> Result<Self> {
        let mut worker = Worker::new(SUBCOMMAND, REQUEST_TIMEOUT);
        let request = Request::Open { event: event.map(str::to_owned) };
        let Response::Header(header) = call(&mut worker, &request, &[file.as_fd()])? else {
            bail!(DAMAGED)
        };
        let (sender, batches) = mpsc::sync_channel(1);
        let parse = move || while sender.send(call(&mut worker, &Request::Next, &[])).is_ok() {};
        threads::spawn("perf-data", parse).or(Err(Limit::Processes))?;
        let (batch, names, exited, first, last_time, periods_differ, total_period, lost_samples) =
            Default::default();
        let mut source = Self {
            header: *header,
            batches,
            batch,
            names,
            exited,
            first,
            last_time,
            periods_differ,
            total_period,
            lost_samples,
        };
        source.read_next_batch()?;
        Ok(source)
    }

    /// Reads the records for the next [`EventSource::poll`], and returns whether there are any.
    pub fn read_next_batch(&mut self) -> Result<bool> {
        let Response::Records(batch) = self.batches.recv()?? else { bail!(DAMAGED) };
        for (_, record) in &batch {
            if let Record::Sample(sample) = record {
                self.total_period = self.total_period.saturating_add(sample.period);
            }
        }
        // No later sum can overflow then.
        if self.total_period > i64::MAX as u64 || self.names.len() > MAX_THREADS {
            bail!(DAMAGED);
        }
        self.batch = batch;
        Ok(!self.batch.is_empty())
    }

    /// perf writes these first, so they are all there before the first poll.
    pub fn kernel_mappings(&self) -> Vec<KernelMmap> {
        let of_kernel = |(_, record): &(u64, Record)| match record {
            Record::KernelMmap(mapping) => Some(mapping.clone()),
            _ => None,
        };
        self.batch.iter().filter_map(of_kernel).collect()
    }

    pub fn is_running(&self, tid: u32) -> bool {
        !self.exited.contains(&tid)
    }

    /// Describes all that has been polled. The file was `written` as the recording ended.
    pub fn recording(&self, written: SystemTime) -> Recording {
        let header = self.header.clone();
        let mut recording = Recording {
            host: header.host,
            kernel: header.kernel,
            architecture: header.architecture,
            event: header.event,
            rate: header.rate,
            target: "a recording by perf".into(),
            lost_samples: self.lost_samples,
            sees_hardirqs: header.sees_hardirqs,
            perf_call_graph: Some(header.call_graph),
            ..Recording::default()
        };
        // A clock has one rate, although some kernels give a late sample the periods that its timer has overrun.
        recording.mixed_rates =
            self.periods_differ && recording.weighs_samples() && !recording.is_clock();
        let last_period =
            if recording.is_clock() { recording.period().min(MAX_NANOSECONDS) } else { 1 };
        recording.duration_nanoseconds = self.last_time + last_period;
        let end =
            written.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as i64;
        recording.start_unix_nanoseconds =
            end.saturating_sub(recording.duration_nanoseconds as i64).max(0);
        if self.lost_samples > 0 {
            let message = format!(
                "perf lost {} records, and any of mappings among them cost names; give `perf record` a larger -m or a lower -F",
                count(self.lost_samples)
            );
            recording.warnings.push(Warning::new("lost-samples", message));
        }
        if !header.other_events.is_empty() {
            let message = format!(
                "only {} was read; --value picks one of the file's other events: {}",
                recording.event,
                header.other_events.join(", ")
            );
            recording.warnings.push(Warning::new("other-events", message));
        }
        recording
    }

    fn event(&mut self, record: Record) -> Option<Event> {
        Some(match record {
            Record::Sample(sample) => {
                let name = |tid| self.names.get(&tid).copied();
                let names =
                    [name(sample.pid).or(name(sample.tid)), name(sample.tid).or(name(sample.pid))];
                Event::Sample(sample::raw(sample, self.last_time, names, &self.header).into())
            }
            Record::Mmap(mmap) => {
                Event::Mmap { pid: mmap.pid, tid: mmap.pid, mapping: mapping(mmap) }
            }
            Record::Name { pid, tid, name, is_exec } => {
                self.names.insert(tid, name);
                return is_exec.then_some(Event::Exec { pid });
            }
            Record::Fork { pid, tid, parent } => {
                self.exited.remove(&tid);
                self.names
                    .extend(parent.and_then(|(_, parent)| Some((tid, *self.names.get(&parent)?))));
                match parent {
                    _ if pid != tid => return None,
                    Some((parent, _)) => Event::Fork { pid, parent },
                    // All of the process's mappings follow, as they do after an exec.
                    None => Event::Exec { pid },
                }
            }
            Record::Exit { tid } => {
                self.exited.extend(self.names.contains_key(&tid).then_some(tid));
                return None;
            }
            Record::Lost { count } => {
                self.lost_samples = self.lost_samples.saturating_add(count);
                return None;
            }
            Record::KernelCode { start, length, name } => Event::KernelCode { start, length, name },
            Record::KernelMmap(_) => return None,
        })
    }
}

impl EventSource for PerfSource {
    fn poll(&mut self) -> Vec<(u64, Event)> {
        let mut events = Vec::with_capacity(self.batch.len());
        for (time, record) in std::mem::take(&mut self.batch) {
            // The records are in order already, so each of the others takes the time of the sample before it.
            if let Record::Sample(sample) = &record {
                let (start, period) = *self.first.get_or_insert((time, sample.period));
                self.periods_differ |= period != sample.period;
                self.last_time = time.saturating_sub(start).clamp(self.last_time, MAX_NANOSECONDS);
            }
            events.extend(self.event(record).map(|event| (self.last_time, event)));
        }
        events
    }
}

fn mapping(mmap: Mmap) -> Mapping {
    let Mmap { start, end, file_offset, device: (major, minor), inode, generation, .. } = mmap;
    let file = FileKey { build_id: mmap.build_id, ..FileKey::new(major, minor, inode, &mmap.path) };
    Mapping { start, end, file_offset, file, generation }
}
