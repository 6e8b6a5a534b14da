//! A sample as the BPF program took it, before any of its addresses has been resolved.

use bpfprof_profile::SampleType;
use profiler_ebpf::abi::{RuntimeFramesHeader, SampleHeader, SnapshotHeader};
use profiler_ebpf::unwind::{Memory, SampledRegisters};

#[derive(Debug)]
pub struct RawSample {
    pub header: SampleHeader,
    pub sample_type: SampleType,
    pub cpu: u32,
    /// The kernel stack and then the user stack, each with its innermost frame first.
    pub addresses: Vec<u64>,
    /// How many of the user addresses the BPF program found. Userspace found the rest.
    pub walked_in_kernel: usize,
    /// Present if the BPF program could not finish the walk.
    pub stack_snapshot: Option<Box<StackSnapshot>>,
    pub interpreter_stack: Option<Box<InterpreterStack>>,
}

impl RawSample {
    pub fn kernel_addresses(&self) -> &[u64] {
        &self.addresses[..self.kernel_depth()]
    }

    pub fn user_addresses(&self) -> &[u64] {
        &self.addresses[self.kernel_depth()..]
    }

    fn kernel_depth(&self) -> usize {
        usize::from(self.header.kernel_frames).min(self.addresses.len())
    }
}

/// A script's frames, as the BPF program copied them from the interpreter.
#[derive(Debug)]
pub struct InterpreterStack {
    pub header: RuntimeFramesHeader,
    pub frames: Vec<u8>,
}

/// The registers at which the BPF program stopped a walk, and a copy of the stack from there up. A
/// stack may hold secrets, so the copy is never written to any output.
#[derive(Debug)]
pub struct StackSnapshot {
    pub header: SnapshotHeader,
    /// Each run of stack memory that was copied: its address and its words.
    pub memory: Vec<(u64, Vec<u64>)>,
}

impl Memory for StackSnapshot {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        let bytes = self.memory.iter().find_map(|(start, words)| {
            let copied: &[u8] = bytemuck::cast_slice(words);
            copied.get(address.checked_sub(*start)? as usize..)?.get(..into.len())
        });
        bytes.map(|bytes| into.copy_from_slice(bytes))
    }
}

impl SampledRegisters for StackSnapshot {
    fn register(&mut self, index: u8) -> Option<u64> {
        self.header.pt_regs.get(usize::from(index)).copied()
    }
}
