//! Turns a sample's kernel addresses into locations, and finds the interrupt among them.

use bpfprof_profile::interrupts::{self, Context, Interrupt, Role, Vector, classify};
use bpfprof_profile::{Id, Location, Stack, Unnamed};
use profiler_ebpf::abi::{SampleHeader, sample_flag, wait_flag};
use rustc_hash::FxHashMap;

use super::symbols::{CORE_KERNEL, KernelModule, KernelSymbol, KernelSymbols};
use crate::symbolize::CodeTables;
use crate::{Host, RawSample};

/// `__schedule` and its callers. Some kernels name it by the start of its section.
const SCHEDULER_FUNCTIONS: [&str; 4] =
    ["__schedule", "__sched_text_start", "schedule", "preempt_schedule"];
/// The functions whose return runs the softirq of a packet that they have queued on this CPU.
const TRANSMIT_FUNCTIONS: [&str; 3] =
    ["__dev_queue_xmit", "ip_finish_output2", "ip6_finish_output2"];

/// A sample's stack while it has only its kernel frames.
pub struct KernelStack {
    pub stack: Stack,
    /// Whether the task is inside `execve`, where its user registers and its mappings may belong to
    /// different programs.
    pub is_in_exec: bool,
    /// Whether the saved user registers are those of the task's previous entry to the kernel.
    pub has_stale_registers: bool,
    /// Whether a thread had left the scheduler before the stack of its wait could be walked. The sample then has no frames.
    pub is_late: bool,
}

#[derive(Clone, Copy)]
pub struct KernelFrame {
    pub location: Id<Location>,
    role: Role,
    /// Whether the next frame out is an interrupted instruction, and not a return address.
    saves_registers: bool,
    /// Whether this is one of [`SCHEDULER_FUNCTIONS`].
    is_scheduler: bool,
    /// Whether this is the function that wakes a task.
    is_wake_up: bool,
    /// Whether this function sends a packet.
    is_transmit: bool,
    is_exit_code: bool,
}

/// A location whose symbol was [`KernelSymbol::is_provisional`].
struct ProvisionalLocation {
    address: u64,
    looked_up_at: u64,
    location: Id<Location>,
}

pub struct KernelStacks {
    pub symbols: KernelSymbols,
    /// The most frames that the kernel's stack walker returns.
    max_depth: usize,
    /// This cache and the next list hold locations of the present interval.
    frames: FxHashMap<u64, KernelFrame>,
    provisional: Vec<ProvisionalLocation>,
}

impl KernelStacks {
    pub fn new(text_start: Option<u64>, modules: Vec<KernelModule>, max_depth: usize) -> Self {
        let (frames, provisional) = Default::default();
        Self { symbols: KernelSymbols::new(text_start, modules), max_depth, frames, provisional }
    }

    pub fn resolve(
        &mut self,
        sample: &RawSample,
        code: &mut CodeTables,
        host: &mut impl Host,
    ) -> KernelStack {
        let (mut addresses, are_hidden) = (sample.kernel_addresses(), self.symbols.are_hidden());
        if are_hidden {
            // Without symbols or a base address, one frame says as much as all of them.
            addresses = &addresses[..addresses.len().min(1)];
        }
        // The user frames go in the same list, unless the stack turns out to be a known one.
        let mut frames =
            Vec::with_capacity(if addresses.is_empty() { 0 } else { sample.addresses.len() });
        let mut roles = Vec::with_capacity(addresses.len());
        let (is_waker, is_wait) = (sample.is_waker(), sample.wait.is_some() && !sample.is_waker());
        let (mut is_interrupted, mut is_in_probe) =
            (sample.wait.is_none(), sample.wait.is_some() && !sample.is_blocked());
        let (mut is_leaving, mut is_sending) = (false, false);
        for address in addresses {
            // A return address points past its call, which may be the next function's first byte.
            let frame = self.frame(address.wrapping_sub((!is_interrupted).into()), code, host);
            // The frames above the scheduler's are those of the tracepoint and of our own BPF program.
            if is_in_probe && if is_waker { frame.is_wake_up } else { frame.is_scheduler } {
                (frames, roles, is_in_probe) =
                    (Vec::with_capacity(frames.capacity()), Vec::new(), false);
            }
            frames.push(frame.location);
            roles.push(frame.role);
            is_leaving |= frame.is_exit_code;
            is_sending |= frame.is_transmit;
            is_interrupted = frame.saves_registers;
        }
        let is_late = is_wait
            && (is_in_probe && !are_hidden && !frames.is_empty()
                || sample.wait.as_ref().is_some_and(|wait| wait.record.has(wait_flag::NOT_WALKED)));
        let traced = traced_interrupt(&sample.header, frames.len());
        let mut interrupt = match (classify(&roles), traced.map(|interrupt| interrupt.context)) {
            _ if is_wait => None,
            _ if are_hidden => traced,
            // The stack shows no vector while the softirq loop is about to call a handler or has
            // just left one, but the tracepoints know which vector that time belongs to.
            (
                Some(Interrupt { context: Context::Softirq(None), frames }),
                Some(context @ Context::Softirq(_)),
            ) => Some(Interrupt { context, frames }),
            (from_symbols, _) => from_symbols,
        };
        if is_late {
            frames.clear();
        } else if is_waker && is_sending && !roles.contains(&Role::HardirqEntry) {
            // A packet to a local socket is received in a softirq on its writer's stack.
            interrupt.take_if(|interrupt| interrupt.context.label() == Some("NET_RX"));
        } else if is_waker && sample.header.flags & sample_flag::IDLE != 0 {
            // Only an interrupt gives an idle CPU work to do.
            interrupt.get_or_insert(Interrupt { context: Context::Hardirq, frames: frames.len() });
        }
        frames.truncate(
            interrupt.filter(|_| is_waker).map_or(usize::MAX, |interrupt| interrupt.frames),
        );
        let stack = Stack {
            kernel_frames: frames.len(),
            frames,
            kernel_truncated: !are_hidden && !is_late && addresses.len() >= self.max_depth,
            interrupt,
            ..Stack::default()
        };
        let has_stale_registers =
            sample.header.flags & sample_flag::AT_KERNEL_BOUNDARY != 0 && !is_leaving;
        KernelStack {
            stack,
            is_in_exec: roles.contains(&Role::Loader),
            has_stale_registers,
            is_late,
        }
    }

    pub fn frame(
        &mut self,
        address: u64,
        code: &mut CodeTables,
        host: &mut impl Host,
    ) -> KernelFrame {
        if let Some(known) = self.frames.get(&address) {
            return *known;
        }
        let unknown = KernelSymbol {
            module: CORE_KERNEL.into(),
            offset: 0,
            name: None,
            is_provisional: false,
        };
        let symbol =
            self.symbols.find(address, |address| host.kernel_symbol(address)).unwrap_or(unknown);
        let name = symbol.name.as_deref();
        let why_unnamed =
            if self.symbols.are_hidden() { Unnamed::KernelHidden } else { Unnamed::BetweenSymbols };
        let location = code.kernel_location(&symbol.module, why_unnamed, symbol.offset, name);
        if symbol.is_provisional {
            self.provisional.push(ProvisionalLocation {
                address,
                looked_up_at: host.now(),
                location,
            });
        }
        let starts_with = |prefixes: &[&str]| {
            name.is_some_and(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
        };
        let frame = KernelFrame {
            location,
            role: name.map_or(Role::Ordinary, Role::of),
            is_scheduler: starts_with(&SCHEDULER_FUNCTIONS),
            is_wake_up: starts_with(&["try_to_wake_up"]),
            is_transmit: starts_with(&TRANSMIT_FUNCTIONS),
            is_exit_code: name.is_some_and(interrupts::is_exit_code),
            saves_registers: name.is_some_and(interrupts::saves_registers),
        };
        self.frames.insert(address, frame);
        frame
    }

    pub fn set_modules(&mut self, modules: Vec<KernelModule>) {
        self.symbols.modules = modules;
        self.frames.clear();
    }

    /// Records that code of this name was loaded at `time`, or without a name, that code was unloaded.
    pub fn replace_code(
        &mut self,
        time: u64,
        start: u64,
        length: u64,
        name: Option<String>,
        code: &mut CodeTables,
    ) {
        let is_replaced = |address: u64| address.wrapping_sub(start) < length;
        for guess in self.provisional.extract_if(.., |guess| is_replaced(guess.address)) {
            // The sample was of an earlier program, and the lookup found this one in its place.
            if name.is_some() && time < guess.looked_up_at {
                code.remove_kernel_symbol(guess.location);
            }
        }
        self.symbols.replace_code(start, length, name);
        self.frames.retain(|address, _| !is_replaced(*address));
    }

    /// Forgets the locations of the interval that has just ended.
    pub fn start_interval(&mut self) {
        (self.frames, self.provisional) = Default::default();
    }
}

/// Returns the interrupt handler that the irq tracepoints saw running when the sample was taken.
fn traced_interrupt(header: &SampleHeader, frames: usize) -> Option<Interrupt> {
    let softirq =
        header.softirq.checked_sub(1).map(|number| Context::Softirq(Vector::numbered(number)));
    let context =
        (header.flags & sample_flag::IN_HARDIRQ != 0).then_some(Context::Hardirq).or(softirq)?;
    (frames > 0).then_some(Interrupt { context, frames })
}
