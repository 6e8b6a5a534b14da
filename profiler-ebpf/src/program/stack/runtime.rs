//! The programs that walk a process that has a language runtime. Each runtime has its own, which
//! userspace loads when it first sees that runtime. A probe goes on in it by a tail call.

use aya_ebpf::helpers::{bpf_get_smp_processor_id, bpf_tail_call};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, ProgramArray};
use profiler_ebpf::abi::{
    MAX_RUNTIME_PROGRAMS, ProcessRuntimes, RuntimeFrame, RuntimeInstance, RuntimeWalkState, WalkEnd,
};
use profiler_ebpf::for_each_runtime;
use profiler_ebpf::unwind::runtimes::{
    self, EveryRuntime, Progress, RuntimeStep, RuntimeWalk, StepContext, StepResult, Walker,
};
use profiler_ebpf::unwind::{Memory, SampledRegisters};

use super::{Scratch, functions, native_step, scratch};
use crate::kernel::{ContextPtr, GROWING_MAP, copy};
use crate::{arch, record, ring, task};

/// The runtimes of each process, keyed by pid. Userspace sets the capacity.
#[map]
static RUNTIMES: HashMap<u32, ProcessRuntimes> = HashMap::with_max_entries(1, GROWING_MAP);

/// A tail call leads only to a program of the caller's own type, so each type has an array.
#[map]
pub static PERF_EVENT_RUNTIMES: ProgramArray =
    ProgramArray::with_max_entries(MAX_RUNTIME_PROGRAMS, 0);
#[map]
pub static TRACEPOINT_RUNTIMES: ProgramArray =
    ProgramArray::with_max_entries(MAX_RUNTIME_PROGRAMS, 0);
#[map]
pub static TRACE_EVENT_RUNTIMES: ProgramArray =
    ProgramArray::with_max_entries(MAX_RUNTIME_PROGRAMS, 0);
#[map]
pub static UPROBE_RUNTIMES: ProgramArray = ProgramArray::with_max_entries(MAX_RUNTIME_PROGRAMS, 0);

/// Userspace gives this one value for each CPU. A per-CPU map cannot have values this large.
#[map]
static RUNTIME_WALKS: Array<RuntimeWalk> = Array::with_max_entries(1, 0);

#[inline(always)]
pub(super) fn runtime_walk() -> Option<&'static mut RuntimeWalk> {
    // SAFETY: the helper takes no arguments, and the value is this CPU's as in `on_this_cpu`.
    unsafe { RUNTIME_WALKS.get_ptr_mut(bpf_get_smp_processor_id()).map(|walk| &mut *walk) }
}

/// How a probe reaches the steps of the runtimes.
#[derive(Clone, Copy)]
pub enum Runtimes {
    OnDemand(&'static ProgramArray),
    /// The steps of every runtime are part of the probe. Before Linux 6.0, a program on arm64 cannot
    /// have both functions and tail calls.
    #[cfg(feature = "compat")]
    Linked,
}

impl Runtimes {
    /// Returns false if the process has no runtime, or its program is not loaded yet.
    #[inline(always)]
    pub(super) fn walk(self, context: ContextPtr) -> bool {
        let Some(Scratch { record, .. }) = scratch() else { return false };
        // SAFETY: any index does, if userspace replaces the value meanwhile.
        let Some(process) = (unsafe { RUNTIMES.get(record.header.pid) }) else { return false };
        match self {
            Self::OnDemand(programs) => {
                let programs = core::ptr::from_ref(programs).cast_mut().cast();
                // SAFETY: the context is the probe's, and the map is an array of programs.
                unsafe { bpf_tail_call(context.0, programs, process.program as u32) };
                false
            }
            #[cfg(feature = "compat")]
            Self::Linked => {
                every_runtime::walk();
                true
            }
        }
    }
}

global_function! {
    /// Returns false if what userspace published is of a program that has gone.
    fn begin_runtimes() -> bool {
        let (Some(scratch), Some(walk)) = (scratch(), runtime_walk()) else { return false };
        let (header, key) = (&scratch.record.header, scratch.snapshot.generation.process_key);
        let Some(process) = RUNTIMES.get_ptr_mut(header.pid) else { return false };
        // SAFETY: every CPU writes the same key. Userspace checks the sequence number of each
        // instance that comes back to it, in case it has replaced the value meanwhile.
        let process = unsafe { &mut *process };
        if process.process_key == 0 {
            process.process_key = key;
        }
        if process.process_key != key || scratch.is_32_bit {
            return false;
        }
        for (slot, instance) in walk.state.slots.iter_mut().zip(&process.instances) {
            copy(instance, &mut slot.instance);
        }
        walk.state.begin(task::thread_pointer(task::current()), header.time);
        functions::begin_sample();
        // While such a runtime compiles, it maps more code faster than userspace can publish the mappings.
        if header.mappings_sequence == 0 && process.instances.iter().any(EveryRuntime::finds_own_code) {
            super::choose_mappings(scratch, || true);
        }
        true
    }
}

#[inline(always)]
fn step<W: Walker>() -> u32 {
    let (Some(scratch), Some(walk)) = (scratch(), runtime_walk()) else {
        return Progress::Done as u32;
    };
    walk.step::<W>(&mut scratch.walk(arch::NATIVE)) as u32
}

/// Does what a step has left to do, and returns whether the walk goes on.
#[inline(always)]
fn follow_up(progress: u32, locate: extern "C" fn() -> u32) -> bool {
    if progress == Progress::NewFrame as u32 {
        if functions::begin_function_if_new() {
            functions::send_spans(locate());
        }
    } else if progress == Progress::Native as u32
        && !native_step()
        && let Some(walk) = runtime_walk()
    {
        walk.end_native();
    }
    progress != Progress::Done as u32
}

#[inline(always)]
fn send_frames() {
    let Some(walk) = runtime_walk() else { return };
    let bytes = walk.state.frame_count as usize * size_of::<RuntimeFrame>();
    ring::send_or_count(walk, size_of::<RuntimeWalkState>() + bytes, false);
}

/// The rest of a probe's work, after its tail call. Returns what the probe itself would.
#[inline(always)]
fn finish<const MAY_LOG: bool>() -> u32 {
    super::finish::<MAY_LOG>();
    record::counters().is_some_and(record::release_scratch).into()
}

/// The `walk_end` byte of a runtime whose walk failed in the sample taken at `time`.
#[inline(always)]
pub fn failure_at(time: u64) -> Option<u8> {
    let state = &runtime_walk().filter(|walk| walk.state.time == time)?.state;
    let mut ends = state.slots.iter().filter(|slot| slot.instance.walker != 0);
    ends.find(|slot| slot.walk_end != WalkEnd::Root.to_byte().into())
        .map(|slot| slot.walk_end as u8)
}

/// An entry point is a plain function, and is in no program's section. aya links every program of an object
/// as it loads the object, and would keep a copy of each runtime's steps for each entry point.
macro_rules! entry_point {
    ($function:ident, $runtime:ident, $suffix:literal, $may_log:literal) => {
        #[unsafe(export_name = concat!(stringify!($runtime), $suffix))]
        extern "C" fn $function() -> u32 {
            walk();
            finish::<$may_log>()
        }
    };
}

/// Declares the loop of one step, and its entry points. The loop is a
/// `bounded_loop` whose functions have the runtime's name in theirs.
macro_rules! runtime_program {
    ($name:ident, $step:expr, $locate:expr $(, $own_step:item)?) => {
        mod $name {
            use super::*;
            use crate::verifier::no_unroll;

            const SIDE: usize = runtimes::MAX_STEPS.isqrt();

            $($own_step)?

            #[unsafe(export_name = concat!(stringify!($name), "_locate"))]
            #[inline(never)]
            pub extern "C" fn locate() -> u32 {
                $locate
            }

            #[unsafe(export_name = concat!(stringify!($name), "_turn"))]
            #[inline(never)]
            extern "C" fn turn() -> u32 {
                follow_up($step, locate).into()
            }

            #[unsafe(export_name = concat!(stringify!($name), "_turns"))]
            #[inline(never)]
            extern "C" fn turns() -> u32 {
                no_unroll(SIDE).all(|_| turn() != 0).into()
            }

            #[unsafe(export_name = concat!(stringify!($name), "_walk"))]
            #[inline(never)]
            pub extern "C" fn walk() -> u32 {
                if begin_runtimes() {
                    no_unroll(SIDE).all(|_| turns() != 0);
                    send_frames();
                } else {
                    crate::stack::walk_native();
                }
                0
            }

            entry_point!(enter, $name, "_entry", false);
            entry_point!(enter_and_log, $name, "_entry_and_log", true);
        }
    };
}

/// Takes the turns between the steps of runtimes, in which the next one is chosen.
struct NoRuntime;

impl Walker for NoRuntime {
    #[inline(always)]
    fn step(_: StepContext, _: &mut (impl Memory + SampledRegisters)) -> StepResult {
        Ok(RuntimeStep::Root)
    }

    #[inline(always)]
    fn finds_own_code(instance: &RuntimeInstance) -> bool {
        EveryRuntime::finds_own_code(instance)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn no_runtime_step() -> u32 {
    step::<NoRuntime>()
}

/// The program of every runtime calls the functions of the others. The verifier takes ten times as long over one
/// function that has all their steps. A chain of calls may use 512 bytes of stack, which leaves a step 256 of them
/// when this program is part of a probe.
macro_rules! runtime_programs {
    ($($module:ident::$walker:ident),+) => {
        $(runtime_program!(
            $module,
            runtime_step(),
            functions::locate::<runtimes::$module::$walker>().into(),
            #[unsafe(export_name = concat!(stringify!($module), "_step"))]
            #[inline(never)]
            pub extern "C" fn runtime_step() -> u32 {
                step::<runtimes::$module::$walker>()
            }
        );)+
        runtime_program!(
            every_runtime,
            match runtime_walk().and_then(|walk| walk.state.active_instance()).map(|instance| instance.walker) {
                $(Some(runtimes::$module::ID) => $module::runtime_step(),)+
                _ => no_runtime_step(),
            },
            match functions::last_frame().map(|context| context.instance.walker) {
                $(Some(runtimes::$module::ID) => $module::locate(),)+
                _ => 0,
            }
        );
    };
}

for_each_runtime!(runtime_programs);
