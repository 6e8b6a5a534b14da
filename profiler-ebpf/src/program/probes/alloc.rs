//! Samples of heap allocations, from uprobes in an allocator.
//!
//! A request is sampled as its function starts. To learn the new block's address, userspace probes the instructions by
//! which that function returns. A uretprobe would replace the return address, and end a program that throws past it.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap};
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::abi::{
    AllocationSampling, AllocatorCall, LiveAllocation, PROBE_ADDRESSES, allocation_id,
};
use profiler_ebpf::barrier;
use profiler_ebpf::unwind::Memory;

use crate::kernel::{ContextPtr, GROWING_MAP, now};
use crate::stack::UserMemory;
use crate::stack::runtime::Runtimes;
use crate::{arch, filter, record, stack, task};

/// The position of `SampleType::AllocatedBytes` in the list of sample types.
const SAMPLE_TYPE: u32 = 3;

#[map]
static ALLOCATION_SAMPLING: Array<AllocationSampling> = Array::with_max_entries(1, 0);
/// Userspace sets the capacities of these two.
#[map]
static ALLOCATOR_CALLS: LruHashMap<u64, AllocatorCall> = LruHashMap::with_max_entries(1, 0);
/// The sampled blocks that have not been freed. A `free` sends no record, so none can be lost.
#[map]
static LIVE_ALLOCATIONS: HashMap<LiveAllocation, u64> = HashMap::with_max_entries(1, GROWING_MAP);
/// Nonzero for a probe at a function's start whose instruction the kernel has to single-step, which costs far more.
#[map]
static STEPPED_PROBES: Array<[u8; PROBE_ADDRESSES]> = Array::with_max_entries(1, 0);

/// What the arguments of an allocating function say.
#[derive(Default)]
struct Request {
    bytes: u64,
    alignment: u64,
    result_at: u64,
    /// The block that the new one replaces.
    old: u64,
}

/// Declares the probe of each signature. A probe cannot tell where it is attached before Linux 5.15.
macro_rules! signatures {
    ($($name:ident: |$arguments:pat_param| $request:expr;)+) => {$(
        sampling_probe!($name, UPROBE_RUNTIMES);

        #[inline(always)]
        fn $name<const MAY_LOG: bool>(context: &RawTracePointContext, runtimes: Runtimes) {
            let registers = ContextPtr(context.as_ptr());
            let $arguments = arch::arguments(registers);
            enter::<MAY_LOG>(registers, &$request, runtimes);
        }
    )+};
}

signatures! {
    on_malloc: |[bytes, ..]| Request { bytes, ..Request::default() };
    on_calloc: |[count, size, _]| Request { bytes: product(count, size), ..Request::default() };
    on_realloc: |[old, bytes, _]| Request { bytes, old, ..Request::default() };
    on_reallocarray: |[old, count, size]| Request { bytes: product(count, size), old, ..Request::default() };
    on_memalign: |[alignment, bytes, _]| Request { bytes, alignment, ..Request::default() };
    on_posix_memalign: |[result_at, alignment, bytes]| Request { bytes, alignment, result_at, old: 0 };
}

/// BPF has no multiplication that reports an overflow, and no request of two such factors could succeed.
#[inline(always)]
fn product(count: u64, size: u64) -> u64 {
    if count.min(size) >> 24 == 0 && count.max(size) >> 40 == 0 { count * size } else { u64::MAX }
}

#[inline(always)]
fn enter<const MAY_LOG: bool>(
    registers: ContextPtr,
    request: &Request,
    runtimes: Runtimes,
) -> Option<()> {
    count_hit_at(registers.read(arch::PC));
    let mut old_id = 0;
    if request.old != 0 {
        // SAFETY: only the owner of a block uses its entry.
        old_id = unsafe { LIVE_ALLOCATIONS.get(key_of(request.old)?) }.map_or(0, |id| *id);
        forget_allocation(request.old);
    }
    let (call, value) = choose(registers, request, old_id)?;
    record::with_scratch(
        record::counters().filter(|_| filter::may_allow_current())?,
        #[inline(always)]
        |counters| {
            let Some(record) = record::begin_if_wanted(now()) else { return };
            (record.header.sample_type, record.header.value) = (SAMPLE_TYPE, value);
            call.id = allocation_id(record.header.time, record.header.tid);
            counters.allocations_sampled += 1;
            stack::walk_user_and_send::<MAY_LOG>(registers, runtimes);
        },
    );
    Some(())
}

/// Notes the current call. If it is to be sampled, this returns it with the sample's value.
#[inline(always)]
fn choose(
    registers: ContextPtr,
    &Request { bytes, alignment: padding, result_at, old }: &Request,
    old_id: u64,
) -> Option<(&'static mut AllocatorCall, u64)> {
    let (pc, sp): (u64, u64) = (registers.read(arch::PC), registers.read(arch::SP));
    let return_address = arch::link_register(registers).or_else(|| UserMemory.read_value(sp))?;
    let call = begin_call(&AllocatorCall {
        sp,
        return_address,
        pc,
        bytes,
        padding,
        result_at,
        id: 0,
        old,
        old_id,
    })?;
    // SAFETY: the helper takes no arguments.
    Some((
        call,
        ALLOCATION_SAMPLING.get(0)?.sample(bytes, unsafe { generated::bpf_get_prandom_u32() })?,
    ))
}

#[inline(always)]
fn last_call() -> Option<&'static mut AllocatorCall> {
    // SAFETY: only the current thread uses its entry.
    ALLOCATOR_CALLS.get_ptr_mut(bpf_get_current_pid_tgid()).map(|call| unsafe { &mut *call })
}

/// Returns the thread's stored copy of `call`, or `None` if `call` is a part of the one before it.
#[inline(always)]
fn begin_call(call: &AllocatorCall) -> Option<&'static mut AllocatorCall> {
    let Some(last) = last_call() else {
        ALLOCATOR_CALLS.insert(bpf_get_current_pid_tgid(), call, 0).ok()?;
        return last_call();
    };
    if last.encloses(call, arch::NATIVE, &mut UserMemory) {
        (last.bytes, last.padding) = (call.bytes, call.padding);
        return None;
    }
    *last = *call;
    Some(last)
}

#[inline(always)]
fn count_hit_at(pc: u64) {
    let stepped = STEPPED_PROBES.get(0);
    count_hit(stepped.is_some_and(|stepped| stepped[barrier(pc as usize) % PROBE_ADDRESSES] != 0));
}

#[inline(always)]
fn count_hit(is_stepped: bool) {
    if let Some(counters) = record::counters() {
        counters.stepped_hits += u64::from(is_stepped);
        counters.emulated_hits += u64::from(!is_stepped);
    }
}

#[inline(always)]
fn key_of(address: u64) -> Option<LiveAllocation> {
    Some(LiveAllocation { process_key: task::generation(task::current())?.process_key, address })
}

global_function! {
    fn forget_allocation(address: u64) -> bool {
        let Some(key) = key_of(address) else { return false };
        let Some(id) = LIVE_ALLOCATIONS.get_ptr_mut(key) else { return false };
        // SAFETY: only the owner of a block uses its entry. The zero stands for a removal, should that fail.
        unsafe { id.write(0) };
        LIVE_ALLOCATIONS.remove(key).is_ok()
    }
}

probe_function! {
    fn on_free(context) {
        let registers = ContextPtr(context.as_ptr());
        count_hit_at(registers.read(arch::PC));
        forget_allocation(arch::arguments(registers)[0]);
    }
}

// Userspace calls a function of its own under this probe, to time a hit.
probe_function! {
    fn on_calibration(context) {
        choose(ContextPtr(context.as_ptr()), &Request::default(), 0);
    }
}

probe_function! {
    fn on_return(context) {
        let registers = ContextPtr(context.as_ptr());
        count_hit(!arch::EMULATES_RETURNS);
        leave(registers.read(arch::SP), registers.read(arch::RESULT));
    }
}

// This is at a jump to a function that returns its first argument, as from `calloc` to `memset`.
probe_function! {
    fn on_return_of_argument(context) {
        let registers = ContextPtr(context.as_ptr());
        count_hit(false);
        leave(registers.read(arch::SP), arch::arguments(registers)[0]);
    }
}

#[inline(always)]
fn leave(sp: u64, result: u64) -> Option<()> {
    let call = last_call().filter(|call| call.sp == sp)?;
    call.sp = 0;
    let address = match call.result_at {
        0 => result,
        _ if result as u32 != 0 => 0,
        at => UserMemory.read_value(at)?,
    };
    if address == 0 && call.bytes != 0 && call.old_id != 0 {
        LIVE_ALLOCATIONS.insert(key_of(call.old)?, call.old_id, 0).ok()?;
    }
    if call.id == 0 {
        // If a sampled block had this address, it was freed by a function that has no probe.
        forget_allocation(address);
    } else if address == 0 || LIVE_ALLOCATIONS.insert(key_of(address)?, call.id, 0).is_ok() {
        record::counters()?.allocations_followed += 1;
    }
    Some(())
}
