//! Runs the walk of an interpreter's own frames, and sends them ahead of their sample.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_ebpf::abi::{Interpreter, RuntimeFramesHeader};
use profiler_ebpf::unwind::runtimes::{MAX_STEPS, RuntimeWalk};

use super::memory::UserMemory;
use crate::kernel::on_this_cpu;
use crate::ring;
use crate::verifier::{LoopBody, read_once};

#[map]
static RUNTIME_WALK: PerCpuArray<RuntimeWalk> = PerCpuArray::with_max_entries(1, 0);

struct Steps<'a>(&'a mut RuntimeWalk);

impl LoopBody for Steps<'_> {
    #[inline(always)]
    fn iterate(&mut self) -> bool {
        self.0.step(&mut UserMemory)
    }
}

/// Does nothing for a process without an interpreter. Inlining this function would nearly double the
/// verifier's time.
#[inline(never)]
pub fn send_frames(interpreter: &Interpreter, time: u64) {
    if interpreter.language == 0 {
        return;
    }
    let Some(walk) = on_this_cpu(&RUNTIME_WALK) else { return };
    walk.begin(interpreter, time);
    Steps(walk).repeat(MAX_STEPS);
    if walk.length > 0 {
        let bytes = size_of::<RuntimeFramesHeader>() + read_once(&walk.length);
        ring::send_or_count(&walk.record, bytes, false);
    }
}

/// The `walk_end` byte of this CPU's last runtime walk, if that was for the sample taken at `time`.
#[inline(always)]
pub fn walk_end_at(time: u64) -> Option<u8> {
    let header = &on_this_cpu(&RUNTIME_WALK)?.record.header;
    (header.time == time).then_some(header.walk_end as u8)
}
