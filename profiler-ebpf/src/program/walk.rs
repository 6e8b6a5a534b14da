//! The walk up a stack. The kernel does its own half.

use aya_ebpf::bindings::BPF_F_USER_STACK;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_ebpf::unwind::{Isa, Rule, WalkEnd, base, step};
use profiler_ebpf::wire::{MAX_USER_FRAMES, Resume, flag, kind};

use crate::kernel::{Loop, Typed, Untyped, fresh, on_this_cpu, opaque, read_user};
use crate::record::Record;
use crate::window::Window;
use crate::{arch, interpreters, ring, rules, task};

/// The walk's state is in a map and not on the stack so that the verifier, which tracks the stack
/// alone, sees each round as the same.
#[map]
static WALK: PerCpuArray<State> = PerCpuArray::with_max_entries(1, 0);

struct State {
    /// Holds the registers of the frame that the walk is at.
    resume: Resume,
    window: Window,
    rule: Rule,
}

struct Walk<'a> {
    state: &'a mut State,
    record: &'a mut Record,
}

impl Walk<'_> {
    /// Adds the present frame and moves to its caller. Returns whether there is one.
    #[inline(always)]
    fn climb(&mut self, isa: Isa, rule: &Rule) -> bool {
        let (State { resume, window, .. }, record) = (&mut *self.state, &mut *self.record);
        let index = opaque(record.frame_count());
        let Some(frame) = record.frames.get_mut(index) else { return false };
        *frame = resume.registers.shown(rule);
        record.header.user_frames += 1;
        let caller = step(isa, rule, &resume.registers, window);
        match caller {
            Ok(caller) => resume.registers = caller,
            Err(end) => record.header.walk_end = end as u8,
        }
        caller.is_ok()
    }
}

struct ByFramePointers<'a, const IS_32_BIT: bool>(Walk<'a>);

impl<const IS_32_BIT: bool> Loop for ByFramePointers<'_, IS_32_BIT> {
    #[inline(always)]
    fn round(&mut self) -> bool {
        match (IS_32_BIT, arch::COMPAT) {
            (false, _) => self.0.climb(arch::NATIVE, &Rule::plain(base::GUESS)),
            (true, Some(isa)) => self.0.climb(isa, &Rule::plain(base::GUESS)),
            (true, None) => self.0.climb(arch::NATIVE, &Rule::plain(base::UNKNOWN)),
        }
    }
}

struct ByTables<'a>(Walk<'a>);

impl Loop for ByTables<'_> {
    #[inline(always)]
    fn round(&mut self) -> bool {
        let header = &mut self.0.record.header;
        let Some(rule) =
            rules::find(header.pid, header.view, self.0.state.resume.registers.instruction())
        else {
            header.walk_end = WalkEnd::Deferred as u8;
            return false;
        };
        let State { resume: Resume { registers, .. }, rule: chosen, .. } = self.0.state;
        *chosen = *rule;
        if arch::NATIVE == Isa::X86_64
            && header.user_frames == 0
            && rule.base == base::GUESS
            && let Some(code) = read_user(registers.pc.wrapping_sub(1))
        {
            *chosen = rule.with_frame_edges(code);
        }
        let rule = &fresh(chosen);
        if rule.base == base::GUESS && header.sure_frames == 0 {
            header.sure_frames = u64::from(header.user_frames) + 1;
        }
        self.0.climb(arch::NATIVE, rule)
    }
}

#[inline(always)]
pub fn add_stack(event: Typed, in_kernel: bool, task: Typed, record: &mut Record) {
    record.header.kernel_frames = if in_kernel { record.walk_in_kernel(event, 0, 0) } else { 0 };
    (record.header.user_frames, record.header.view, record.header.sure_frames) = (0, 0, 0);
    record.header.walk_end = WalkEnd::Root as u8;

    let Some(saved) = task::user_registers(task) else { return };
    if config!(kernel_walker) == 0 {
        user_half(task, saved, record);
    } else {
        let first = record.header.kernel_frames.into();
        record.header.user_frames = record.walk_in_kernel(event, first, BPF_F_USER_STACK);
        record.header.flags |= flag::KERNEL_WALKED;
        record.header.walk_end = WalkEnd::Lost as u8;
    }
}

/// Adds the user frames to `record`, starting from the registers in the interrupt or syscall frame.
#[inline(always)]
fn user_half(task: Typed, saved: Typed, record: &mut Record) {
    let Some(state) = on_this_cpu(&WALK) else { return };
    state.resume.registers = arch::registers(saved);
    // An exec, a signal and a restart each move the address while the call is still running.
    let before = state.resume.registers.pc.wrapping_sub(arch::SYSTEM_CALL.len() as u64);
    if arch::is_in_system_call(saved) && read_user(before) == Some(arch::SYSTEM_CALL) {
        record.header.flags |= flag::AFTER_SYSTEM_CALL;
    }
    state.window.open(Untyped(saved.0 as u64));
    // Stands unless a step fails first.
    record.header.walk_end = WalkEnd::TooDeep as u8;
    let rounds = MAX_USER_FRAMES as u32;
    if arch::is_32_bit(saved) {
        ByFramePointers::<true>(Walk { state, record }).repeat(rounds);
    } else if config!(use_tables) == 0 {
        ByFramePointers::<false>(Walk { state, record }).repeat(rounds);
    } else {
        state.resume.stamp = task::stamp(task).unwrap_or(0);
        record.header.view =
            rules::view_of(record.header.pid, state.resume.stamp).map_or(0, |view| {
                interpreters::send_frames(&view.interpreter, record.header.time);
                view.serial
            });
        ByTables(Walk { state, record }).repeat(rounds);
        if record.header.walk_end == WalkEnd::Deferred as u8 {
            defer(task, state, record);
        }
    }
}

/// Sends what userspace needs to finish the walk. Without room for that, the stack ends here.
/// Inlined, this or an interpreter's walk nearly doubles the verifier's time.
#[inline(never)]
fn defer(task: Typed, state: &mut State, record: &mut Record) {
    let (resume, saved) = (&mut state.resume, state.window.saved.0);
    resume.kind = kind::RESUME.into();
    // SAFETY: the helper checks the address, and the registers fit.
    unsafe {
        generated::bpf_probe_read_kernel(
            resume.saved.as_mut_ptr().cast(),
            arch::SAVED_BYTES,
            saved as _,
        )
    };
    // Outside our pid namespace, userspace knows no more than we do.
    if record.header.pid != 0 && ring::send_or_count(resume, size_of::<Resume>(), false) {
        state.window.send_from(resume.registers.sp, task::stack_top(task, resume.registers.sp));
    } else {
        Walk { state, record }.climb(arch::NATIVE, &Rule::plain(base::UNKNOWN));
    }
}
