//! Parses the records that the BPF program writes to its rings.

use bpfprof_pipeline::{CopiedMemory, Event, RawSample, RuntimeStack, SampledWait, StackSnapshot};
use bpfprof_profile::text::until_nul;
use bpfprof_profile::{Labels, SampleType};
use bytemuck::Pod;
use profiler_ebpf::abi::{
    CgroupRecord, Label, LabelsHeader, MAX_KERNEL_FRAMES, RuntimeWalkState, SampleHeader,
    WaitRecord, WalkEnd, record_kind, sample_flag,
};

/// What one record of the BPF program says. Only events go on to the pipeline.
#[derive(Debug)]
pub enum Record {
    Event(Event),
    /// One component of the path of a cgroup that is not in the cgroup filter's cache.
    CgroupPath {
        hierarchy_index: usize,
        id: u64,
        parent: u64,
        name: String,
    },
}

/// Parses the records of one ring. A sample's wait, labels, stack snapshot and script frames come in records of
/// their own before it, and are kept here until it comes.
#[derive(Default)]
pub struct RecordParser {
    wait: Option<WaitRecord>,
    stack_snapshot: Option<Box<StackSnapshot>>,
    runtime_stack: Option<Box<RuntimeStack>>,
    /// The memory of new functions, and the time of the sample that has them.
    runtime_memory: (u64, CopiedMemory),
    labels: Option<(u64, Labels)>,
}

/// Removes the markers with which the callchain of a precise event says whose frames follow. They are
/// the highest 4,095 numbers, and are not addresses.
fn remove_context_markers(header: &mut SampleHeader, addresses: &mut Vec<u64>) {
    let is_address = |word: &u64| *word < perf_event_open_sys::bindings::PERF_CONTEXT_MAX;
    let (kernel, user) = addresses.split_at(addresses.len().min(header.kernel_frames.into()));
    let mut kept =
        Vec::from_iter(kernel.iter().copied().filter(is_address).take(MAX_KERNEL_FRAMES));
    header.kernel_frames = kept.len() as u16;
    let is_own_walk = header.flags & sample_flag::KERNEL_WALKED == 0;
    kept.extend(user.iter().filter(|word| is_own_walk || is_address(word)));
    header.user_frames = kept.len() as u16 - header.kernel_frames;
    *addresses = kept;
}

fn parse_labels(LabelsHeader { trace, .. }: &LabelsHeader, labels: &[Label]) -> Labels {
    let ids = [(Labels::TRACE_ID, &trace.trace_id[..]), (Labels::SPAN_ID, &trace.span_id[..])];
    // An id of zeros says that there is none.
    let ids =
        ids.into_iter().filter(|(_, id)| trace.valid != 0 && id.iter().any(|byte| *byte != 0));
    let text = |start: &[u8], length: u64| match start.get(..length as usize) {
        Some(whole) => String::from_utf8_lossy(whole).into_owned(),
        None => String::from_utf8_lossy(start).into_owned() + "…",
    };
    let pair = |label: &Label| {
        (text(&label.key, label.key_length), text(&label.value, label.value_length))
    };
    ids.map(|(key, id)| (key.into(), hex::encode(id))).chain(labels.iter().map(pair)).collect()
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
                let (mut header, addresses): (SampleHeader, _) = split(bytes)?;
                let mut addresses = words(addresses)?.to_vec();
                if header.exact_address != 0 {
                    remove_context_markers(&mut header, &mut addresses);
                }
                let has_snapshot = header.end() == WalkEnd::Deferred
                    || header.flags & sample_flag::OUTDATED_MAPPINGS != 0;
                let sample_type = *SampleType::ALL.get(header.sample_type as usize)?;
                let wait = self.wait.take().filter(|_| sample_type == SampleType::OffCpu);
                let sample = RawSample {
                    header,
                    sample_type,
                    wait: wait
                        .map(|record| SampledWait { record, ..SampledWait::default() }.into()),
                    cpu,
                    addresses,
                    walked_in_kernel: header.user_frames.into(),
                    // If an earlier sample found the ring full, its parts are still here.
                    stack_snapshot: self.stack_snapshot.take().filter(|_| has_snapshot),
                    runtime_stack: self
                        .runtime_stack
                        .take()
                        .filter(|stack| stack.state.time == header.time),
                    labels: self
                        .labels
                        .take()
                        .filter(|(time, _)| *time == header.time)
                        .unwrap_or_default()
                        .1,
                };
                return Some((header.time, Record::Event(Event::Sample(sample.into()))));
            }
            record_kind::WAIT => self.wait = Some(split(bytes)?.0),
            record_kind::LABELS => {
                let (header, labels): (LabelsHeader, _) = split(bytes)?;
                self.labels = Some((
                    header.time,
                    parse_labels(&header, bytemuck::try_cast_slice(labels).ok()?),
                ));
            }
            record_kind::THREAD_EXIT => {
                let (thread, _): (WaitRecord, _) = split(bytes)?;
                return Some((thread.switched_out, Record::Event(Event::ThreadExit(thread))));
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
                let (state, frames): (RuntimeWalkState, _) = split(bytes)?;
                let (time, memory) = std::mem::take(&mut self.runtime_memory);
                let memory = if time == state.time { memory } else { CopiedMemory::default() };
                let frames = bytemuck::try_cast_slice(frames).ok()?.to_vec();
                self.runtime_stack = Some(RuntimeStack { state, frames, memory }.into());
            }
            record_kind::RUNTIME_MEMORY => {
                let ([_kind, time, start], copied): ([u64; 3], _) = split(bytes)?;
                if self.runtime_memory.0 != time {
                    self.runtime_memory = (time, CopiedMemory::default());
                }
                self.runtime_memory.1.0.push((start, copied.to_vec()));
            }
            _ => {}
        }
        None
    }
}
