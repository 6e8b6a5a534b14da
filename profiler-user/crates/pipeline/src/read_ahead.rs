//! Fetches the memory that a deferred walk needs to pass the frames of a JIT compiler. A stack snapshot has only
//! the stack, and the compiler's records of its code are elsewhere.
//!
//! Only a worker may read a process, and a request for each read would be slow. So the worker takes the same
//! steps first, as far as the next native frame, and returns all that it read.

use bytemuck::{Pod, Zeroable};
use profiler_ebpf::abi::{RuntimeWalkState, SampleHeader, SnapshotHeader};
use profiler_ebpf::unwind::runtimes::{EveryRuntime, MAX_STEPS, RuntimeWalk};
use profiler_ebpf::unwind::{Isa, Memory, Registers, Rule, SampledRegisters, Thread, Walk};

use crate::{CopiedMemory, StackSnapshot};

/// A walk whose next step is a JIT compiler's. The snapshot's registers are those of that frame.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PausedWalk {
    pub state: RuntimeWalkState,
    pub snapshot: SnapshotHeader,
}

struct LiveThread<'a> {
    stack: StackSnapshot,
    process: &'a mut dyn Memory,
    copied: CopiedMemory,
}

impl Memory for LiveThread<'_> {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        self.copied.read(address, into).or_else(|| {
            self.process.read(address, into)?;
            self.copied.0.push((address, into.to_vec()));
            Some(())
        })
    }

    /// The thread has run on since the sample, so its live stack is of no use.
    fn read_stack_word(&mut self, address: u64) -> Option<u64> {
        self.stack.read_stack_word(address)
    }
}

impl SampledRegisters for LiveThread<'_> {
    const IS_LATE: bool = true;

    fn register(&mut self, index: u8) -> Option<u64> {
        self.stack.header.pt_regs.get(usize::from(index)).copied()
    }
}

impl Thread for LiveThread<'_> {
    fn find_rule(&mut self, _: &SampleHeader, _: &Registers) -> Option<Rule> {
        None
    }

    fn store_frame(&mut self, _: &SampleHeader, _: u64) {}
}

/// Returns what the next steps of a walk read from `process`. `stack` is the memory of its stack snapshot.
pub fn read_ahead(
    isa: Isa,
    PausedWalk { state, snapshot }: PausedWalk,
    stack: Vec<(u64, Vec<u64>)>,
    process: &mut dyn Memory,
) -> CopiedMemory {
    let stack = StackSnapshot { header: snapshot, memory: stack };
    let thread = LiveThread { stack, process, copied: CopiedMemory::default() };
    let (header, registers) = (&mut SampleHeader::zeroed(), &mut { snapshot.registers });
    let mut walk = Walk { isa, header, registers, saved: &mut { snapshot.saved }, thread };
    let mut runtimes = RuntimeWalk { state, ..RuntimeWalk::zeroed() };
    for _ in 0..MAX_STEPS {
        if !runtimes.state.is_in_jit_code() {
            break;
        }
        runtimes.step::<EveryRuntime>(&mut walk);
    }
    walk.thread.copied
}
