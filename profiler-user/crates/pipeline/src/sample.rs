//! A sample as the BPF program took it, before any of its addresses has been resolved.

use bpfprof_profile::{Labels, SampleType};
use profiler_ebpf::abi::{
    RuntimeFrame, RuntimeInstance, RuntimeWalkState, SampleHeader, SnapshotHeader,
};
use profiler_ebpf::unwind::{Isa, Memory, Registers};

use crate::SampledWait;

#[derive(Clone, Debug)]
pub struct RawSample {
    pub header: SampleHeader,
    pub sample_type: SampleType,
    pub cpu: u32,
    /// The kernel stack and then the user stack, each with its innermost frame first.
    pub addresses: Vec<u64>,
    /// How many of the user addresses the BPF program found. Userspace found the rest.
    pub walked_in_kernel: usize,
    /// Present if the BPF program could not finish the walk, or walked by outdated mappings.
    pub stack_snapshot: Option<Box<StackSnapshot>>,
    /// Present if the BPF program knew a runtime of the process.
    pub runtime_stack: Option<Box<RuntimeStack>>,
    /// Present in a sample of time off the CPU.
    pub wait: Option<Box<SampledWait>>,
    pub labels: Labels,
}

impl RawSample {
    /// Whether the sample is of the code that ended a wait, which may be outside the target.
    pub fn is_waker(&self) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.is_waker())
    }

    /// Whether this is a CPU sample that brings nothing which another sample needs.
    pub(crate) fn is_self_contained(&self) -> bool {
        self.sample_type == SampleType::Cpu
            && self.stack_snapshot.is_none()
            && self.runtime_stack.is_none()
    }

    /// Whether the thread is still off its CPU.
    pub fn is_blocked(&self) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.is_open())
    }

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

/// The frames of a process's language runtimes, innermost first.
#[derive(Clone, Debug, Default)]
pub struct RuntimeStack {
    pub state: RuntimeWalkState,
    pub frames: Vec<RuntimeFrame>,
    /// The memory that names those of the functions that no earlier sample had.
    pub memory: CopiedMemory,
}

impl RuntimeStack {
    pub fn instance_of(&self, frame: &RuntimeFrame) -> &RuntimeInstance {
        &self.state.slots[usize::from(frame.slot) % self.state.slots.len()].instance
    }

    /// Returns the frames of JIT compilers. Each is the same frame as the native one at its `native_depth`.
    pub fn jit_frames(&self) -> impl Iterator<Item = &RuntimeFrame> {
        self.frames.iter().filter(|frame| self.instance_of(frame).is_jit())
    }

    pub fn instances(&self) -> impl Iterator<Item = &RuntimeInstance> {
        self.state.slots.iter().map(|slot| &slot.instance).filter(|instance| instance.walker != 0)
    }
}

/// Pieces of a process's memory, each with its address. A read must lie within one piece.
#[derive(Clone, Debug, Default)]
pub struct CopiedMemory(pub Vec<(u64, Vec<u8>)>);

impl Memory for CopiedMemory {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        read_from(self.0.iter().map(|(start, bytes)| (*start, &bytes[..])), address, into)
    }
}

/// The registers at which the BPF program stopped a walk, and a copy of the stack from there up. A
/// stack may hold secrets, so the copy is never written to any output.
#[derive(Clone, Debug)]
pub struct StackSnapshot {
    pub header: SnapshotHeader,
    /// Each run of stack memory that was copied: its address and its words.
    pub memory: Vec<(u64, Vec<u64>)>,
}

impl StackSnapshot {
    /// Returns a snapshot without memory, from which a walk starts at the sampled instruction, or `None` if `pt_regs` lacks a register.
    pub fn at_sample(isa: Isa, pt_regs: &[u64]) -> Option<Self> {
        let indexes = if isa == Isa::Arm64 { [32, 31, 29, 30] } else { [16, 19, 4, 5] };
        let [pc, sp, fp, extra] = indexes.map(|index| pt_regs.get(index).copied());
        let registers =
            Registers { pc: pc?, sp: sp?, fp: fp?, extra: extra?, flags: Registers::AT_SAMPLE };
        let mut header = SnapshotHeader { registers, ..bytemuck::Zeroable::zeroed() };
        header.pt_regs.iter_mut().zip(pt_regs).for_each(|(slot, register)| *slot = *register);
        Some(Self { header, memory: Vec::new() })
    }
}

impl Memory for StackSnapshot {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        read_from(
            self.memory.iter().map(|(start, words)| (*start, bytemuck::cast_slice(words))),
            address,
            into,
        )
    }
}

/// Reads from the first of `pieces` that has all of the bytes. Each piece comes with its address.
fn read_from<'a>(
    mut pieces: impl Iterator<Item = (u64, &'a [u8])>,
    address: u64,
    into: &mut [u8],
) -> Option<()> {
    let bytes = pieces.find_map(|(start, piece)| {
        piece.get(address.checked_sub(start)? as usize..)?.get(..into.len())
    });
    bytes.map(|bytes| into.copy_from_slice(bytes))
}
