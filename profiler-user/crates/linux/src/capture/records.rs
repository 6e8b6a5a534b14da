//! Parses the records that the BPF program writes to its rings.

use bpfprof_pipeline::{Event, InterpreterStack, RawSample, StackSnapshot};
use bpfprof_profile::SampleType;
use bpfprof_profile::text::until_nul;
use bytemuck::Pod;
use profiler_ebpf::abi::{CgroupRecord, SampleHeader, WalkEnd, record_kind};

/// What one record from the kernel says. Only events go on to the pipeline.
#[derive(Debug)]
pub enum Record {
    Event(Event),
    /// A thread of this process has exited, perhaps its last.
    ThreadExit {
        pid: u32,
    },
    /// One component of the path of a cgroup that is not in the cgroup filter's cache.
    CgroupPath {
        hierarchy_index: usize,
        id: u64,
        parent: u64,
        name: String,
    },
}

/// Parses the records of one ring. A sample's stack snapshot and script frames come in records of
/// their own before it, and are kept here until it comes.
#[derive(Default)]
pub struct RecordParser {
    stack_snapshot: Option<Box<StackSnapshot>>,
    interpreter_stack: Option<Box<InterpreterStack>>,
}

/// Splits a record into its header and the rest.
fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (header, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(header), rest))
}

/// A ring aligns each record to eight bytes, so this fails only for a malformed record.
fn words(bytes: &[u8]) -> Option<&[u64]> {
    bytemuck::try_cast_slice(bytes).ok()
}

impl RecordParser {
    /// Returns the record and its time, which is 0 for a record that has none. Returns `None` for a
    /// part of a later sample, and for a malformed record, which our own program never writes.
    pub fn parse(&mut self, cpu: u32, bytes: &[u8]) -> Option<(u64, Record)> {
        match *bytes.first()? {
            record_kind::SAMPLE => {
                let (header, addresses): (SampleHeader, _) = split(bytes)?;
                let sample = RawSample {
                    header,
                    sample_type: *SampleType::ALL.get(header.sample_type as usize)?,
                    cpu,
                    addresses: words(addresses)?.to_vec(),
                    walked_in_kernel: header.user_frames.into(),
                    // If an earlier sample found the ring full, its parts are still here.
                    stack_snapshot: self
                        .stack_snapshot
                        .take()
                        .filter(|_| header.end() == WalkEnd::Deferred),
                    interpreter_stack: self
                        .interpreter_stack
                        .take()
                        .filter(|stack| stack.header.time == header.time),
                };
                return Some((header.time, Record::Event(Event::Sample(sample.into()))));
            }
            record_kind::OFF_CPU | record_kind::THREAD_EXIT => {
                return Some((0, Record::Event(Event::OffCpuTimes(split(bytes)?.0))));
            }
            record_kind::CGROUP => {
                let (CgroupRecord { hierarchy, id, parent, name, .. }, _) = split(bytes)?;
                let (hierarchy_index, name) = (hierarchy.into(), until_nul(&name));
                return Some((0, Record::CgroupPath { hierarchy_index, id, parent, name }));
            }
            record_kind::SNAPSHOT_HEADER => {
                self.stack_snapshot = split(bytes)
                    .map(|(header, _)| StackSnapshot { header, memory: Vec::new() }.into());
            }
            record_kind::SNAPSHOT_PAGE => {
                let (&[_kind, start, _length], page) = words(bytes)?.split_first_chunk()?;
                let memory = &mut self.stack_snapshot.as_mut()?.memory;
                match memory.last_mut() {
                    Some((first, run)) if first.wrapping_add(8 * run.len() as u64) == start => {
                        run.extend_from_slice(page)
                    }
                    _ => memory.push((start, page.to_vec())),
                }
            }
            record_kind::RUNTIME_FRAMES => {
                let (header, frames) = split(bytes)?;
                self.interpreter_stack =
                    Some(InterpreterStack { header, frames: frames.to_vec() }.into());
            }
            _ => {}
        }
        None
    }
}
