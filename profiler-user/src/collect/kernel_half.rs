//! Turns the kernel addresses of a sample into locations, and finds the interrupt among them.

use bpfprof_profile::Stack;
use bpfprof_profile::interrupts::{Context, Interrupt, Role, Vector, classify};
use profiler_ebpf::wire::{SampleHeader, flag};

use super::locations::Locations;
use crate::capture::Sample;
use crate::jit;

/// A sample's kernel half, which is named at its own time.
pub struct Begun {
    pub time: u64,
    pub stack: Stack,
    pub in_exec: bool,
    /// Its process, if that has generated code.
    pub generator: Option<jit::Number>,
}

/// `None` for a sample of the idle loop unless `keeps_idle`. `kernel_limit` is the most frames that
/// the kernel's walker returns.
pub fn resolve(
    sample: &Sample,
    locations: &mut Locations,
    kernel_limit: usize,
    keeps_idle: bool,
) -> Option<Begun> {
    let (mut addresses, hidden) = (sample.halves().0, locations.kernel_symbols().are_hidden());
    if hidden {
        // Without names or a known base, one frame says as much as all of them.
        addresses = &addresses[..addresses.len().min(1)];
    }
    let (mut frames, mut roles) =
        (Vec::with_capacity(sample.frames.len()), Vec::with_capacity(addresses.len()));
    let (mut interrupted, is_switch) = (true, sample.header.flags & flag::OFF_CPU != 0);
    for address in addresses {
        // A return address points past its call, which may be the next function's first byte.
        let frame = locations.kernel(address.wrapping_sub((!interrupted).into()));
        // What is above the scheduler is the tracepoint, and our own program.
        if is_switch && frame.is_scheduler {
            frames.clear();
        }
        frames.push(frame.location);
        roles.push(frame.role);
        interrupted = frame.saves_registers;
    }
    let traced = traced_interrupt(&sample.header, addresses.len());
    let interrupt = match (classify(&roles), traced.map(|it| it.context)) {
        _ if is_switch => None,
        _ if hidden => traced,
        // Between the tracepoints, a vector's time includes the code that calls its handler.
        (
            Some(Interrupt { context: Context::Softirq(None), frames }),
            Some(context @ Context::Softirq(_)),
        ) => Some(Interrupt { context, frames }),
        (named, _) => named,
    };
    let kernel_truncated = !hidden && addresses.len() >= kernel_limit;
    let stack = Stack {
        kernel_frames: frames.len(),
        frames,
        kernel_truncated,
        interrupt,
        ..Stack::default()
    };
    let wanted = sample.header.flags & flag::IDLE == 0 || keeps_idle || interrupt.is_some();
    let generator = locations.jit.number_of(sample.header.pid);
    let (time, in_exec) = (sample.header.time, roles.contains(&Role::Loader));
    wanted.then_some(Begun { time, stack, in_exec, generator })
}

/// The handler that the tracepoints saw a sample in.
fn traced_interrupt(header: &SampleHeader, frames: usize) -> Option<Interrupt> {
    let softirq =
        header.softirq.checked_sub(1).map(|number| Context::Softirq(Vector::numbered(number)));
    let context = (header.flags & flag::IN_HARDIRQ != 0).then_some(Context::Hardirq).or(softirq)?;
    (frames > 0).then_some(Interrupt { context, frames })
}
