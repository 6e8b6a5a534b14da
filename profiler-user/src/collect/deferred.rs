//! The samples whose walk is being finished in the background.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::kernel_half::Begun;
use crate::capture::{Sample, Tables};
use crate::os::limits::Limit;
use crate::process::{AddressSpace, FileId, Processes};
use crate::unwind::{Layout, Unwinder};
use crate::worker::Stopping;

/// Past this many, a sample is given without its stack's bytes, and so ends where it is. Each may
/// hold 128 KiB.
const MAX_WAITING_WITH_STACKS: usize = 2048;
const MAX_LAYOUTS: usize = 4096;

/// A sample whose user half is complete, with what was known at its time.
pub type Finished = (Sample, (Begun, Option<Arc<AddressSpace>>));

pub struct Deferred {
    unwinder: Unwinder,
    waiting: VecDeque<(Begun, Option<Arc<AddressSpace>>)>,
    /// By pid, until the process's mappings change; with the kernel's latest stamp for it.
    layouts: FxHashMap<u32, (Layout, u64)>,
}

impl Deferred {
    pub fn new(tables: Tables) -> Result<Self, Limit> {
        Ok(Self {
            unwinder: Unwinder::start(tables)?,
            waiting: VecDeque::new(),
            layouts: FxHashMap::default(),
        })
    }

    /// Returns whether the process's executable memory has changed with no record of it.
    pub fn submit(
        &mut self,
        mut sample: Box<Sample>,
        begun: Begun,
        processes: &mut Processes,
    ) -> bool {
        if let Some(rest) =
            sample.rest.as_mut().filter(|_| self.waiting.len() >= MAX_WAITING_WITH_STACKS)
        {
            rest.stretches = Vec::new();
        }
        if self.layouts.len() >= MAX_LAYOUTS {
            self.forget_all();
        }
        let (pid, stamp) =
            (sample.header.pid, sample.rest.as_ref().map_or(0, |rest| rest.resume.stamp));
        let space = processes.space(pid).cloned();
        let new = || {
            let (serial, space) = (processes.next_serial(), space.clone().unwrap_or_default());
            (Layout { serial, space }, stamp)
        };
        let (layout, last_stamp) = self.layouts.entry(pid).or_insert_with(new);
        self.unwinder.submit(sample, layout.clone());
        self.waiting.push_back((begun, space));
        std::mem::replace(last_stamp, stamp) != stamp
    }

    /// The kernel's view of this process no longer holds.
    pub fn forget(&mut self, pid: u32) {
        if self.layouts.remove(&pid).is_some() {
            self.unwinder.retract(pid);
        }
    }

    pub fn forget_all(&mut self) {
        self.layouts.drain().for_each(|(pid, _)| self.unwinder.retract(pid));
    }

    pub fn forget_files(&self, files: &[FileId]) {
        self.unwinder.forget(files.to_vec());
    }

    /// The time of the oldest sample that has not come back.
    pub fn oldest(&self) -> Option<u64> {
        self.waiting.front().map(|(begun, _)| begun.time)
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn ready(&mut self) -> Vec<Finished> {
        let samples = self.unwinder.ready();
        let count = samples.len();
        samples.into_iter().zip(self.waiting.drain(..count)).collect()
    }

    pub fn finish(self) -> (Vec<Finished>, Stopping) {
        let (samples, worker) = self.unwinder.finish();
        (samples.into_iter().zip(self.waiting).collect(), worker)
    }
}
