//! Turns one of perf's samples into the sample that the BPF program would have sent.

use bpfprof_pipeline::{RawSample, StackSnapshot};
use bpfprof_profile::{CallGraph, SampleType};
use bytemuck::Zeroable;
use profiler_ebpf::abi::{MAX_USER_FRAMES, SampleHeader, UnwindError, WalkEnd, sample_flag};
use profiler_ebpf::unwind::Isa;

use super::records::{Header, Sample};

/// The index of the code segment in `pt_regs` on x86-64, and its value in a 32-bit program.
const CS: (usize, u64) = (17, 0x23);
const UNKNOWN_NAME: [u8; 16] = *b"[unknown]\0\0\0\0\0\0\0";

/// `names` are those of the process and of the thread.
pub fn raw(sample: Sample, time: u64, names: [Option<[u8; 16]>; 2], file: &Header) -> RawSample {
    let Sample { pid, tid, mut kernel, mut user, .. } = sample;
    let is_cut = kernel.len() + user.len() >= file.max_frames;
    kernel.truncate(MAX_USER_FRAMES);
    user.truncate(MAX_USER_FRAMES);
    let snapshot = snapshot(&sample.registers, &sample.stack, file.is_arm64());
    let end = match file.call_graph {
        _ if snapshot.is_some() => WalkEnd::Deferred,
        CallGraph::None => WalkEnd::Failed(UnwindError::TooDeep),
        CallGraph::FramePointers if is_cut => WalkEnd::Failed(UnwindError::TooDeep),
        // A kernel thread has no user stack.
        _ if user.is_empty() => WalkEnd::Root,
        _ => WalkEnd::Failed(UnwindError::Unexplained),
    };
    if snapshot.is_some() {
        user.clear();
    }
    let is_idle = pid == 0 && tid == 0 && user.is_empty() && snapshot.is_none();
    let flags = [
        (is_idle, sample_flag::IDLE),
        (snapshot.is_none(), sample_flag::KERNEL_WALKED),
        (sample.is_in_guest, sample_flag::IN_GUEST),
    ];
    let innermost = kernel
        .first()
        .or(user.first())
        .copied()
        .or(snapshot.as_ref().map(|copy| copy.header.registers.pc));
    let [process_name, thread_name] = names.map(|name| name.unwrap_or(UNKNOWN_NAME));
    let header = SampleHeader {
        flags: flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum(),
        walk_end: end.to_byte(),
        kernel_frames: kernel.len() as u16,
        user_frames: user.len() as u16,
        time,
        value: sample.period,
        pid,
        tid,
        exact_address: if innermost == Some(sample.address) || sample.is_in_guest {
            0
        } else {
            sample.address
        },
        process_name,
        thread_name,
        ..SampleHeader::zeroed()
    };
    RawSample {
        header,
        sample_type: SampleType::Cpu,
        cpu: sample.cpu,
        walked_in_kernel: user.len(),
        addresses: [kernel, user].concat(),
        stack_snapshot: snapshot.map(Box::new),
        runtime_stack: None,
        wait: None,
        labels: Default::default(),
    }
}

/// Returns `None` if the sample has no user registers.
fn snapshot(pt_regs: &[u64], stack: &[u8], is_arm64: bool) -> Option<StackSnapshot> {
    let mut snapshot =
        StackSnapshot::at_sample(if is_arm64 { Isa::Arm64 } else { Isa::X86_64 }, pt_regs)?;
    let registers = snapshot.header.registers;
    // A walk reads aligned words, and a 32-bit stack pointer may be in the middle of one.
    let (start, padding) = (registers.sp & !7, &[0; 8][..registers.sp as usize % 8]);
    snapshot.memory = vec![(start, bytemuck::pod_collect_to_vec(&[padding, stack].concat()))];
    (registers.pc | registers.sp != 0).then_some(snapshot)
}

pub fn isa_of(sample: &RawSample, is_arm64: bool) -> Isa {
    match &sample.stack_snapshot {
        _ if is_arm64 => Isa::Arm64,
        Some(snapshot) if snapshot.header.pt_regs[CS.0] == CS.1 => Isa::X86,
        _ => Isa::X86_64,
    }
}
