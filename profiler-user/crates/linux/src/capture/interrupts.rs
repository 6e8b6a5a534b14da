//! Attaches the tracepoints that track interrupt handlers, and reads the times that they add up.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, MapData, PerCpuHashMap};
use bpfprof_profile::interrupts::Vector;
use bpfprof_profile::{Handler, HandlerKind};
use profiler_ebpf::abi::{HandlerTimes, irq_kind};

use super::loading::{attach, take_map};
use crate::filter::cpus;

/// How many distinct softirq vectors, device lines and system vectors can be timed.
pub const MAX_HANDLERS: u32 = 2048;

/// x86's own interrupts, by the names of their tracepoints. Other architectures have none.
const SYSTEM_VECTORS: [(&str, u32); 11] = [
    ("local_timer", 0xec),
    ("deferred_error_apic", 0xf4),
    ("irq_work", 0xf6),
    ("x86_platform_ipi", 0xf7),
    ("threshold_apic", 0xf9),
    ("thermal_apic", 0xfa),
    ("call_function_single", 0xfb),
    ("call_function", 0xfc),
    ("reschedule", 0xfd),
    ("error_apic", 0xfe),
    ("spurious_apic", 0xff),
];

/// How much the tracepoints do. They cost something at every interrupt, so the default is nothing.
#[derive(Clone, Copy, PartialEq)]
pub enum IrqTracing {
    Off,
    /// Record in each sample which handler it is in.
    Track,
    /// Do that, and also add up the time of each handler.
    Time,
}

pub struct IrqTracer {
    on: Array<MapData, u32>,
    times: PerCpuHashMap<MapData, u32, [u8; size_of::<HandlerTimes>()]>,
}

impl IrqTracer {
    pub fn attach(ebpf: &mut Ebpf, tracing: IrqTracing, sees_hardirqs: bool) -> Result<Self> {
        // Each exit is attached before its entry, so that no handler is entered and never left.
        if tracing != IrqTracing::Off {
            attach(ebpf, "softirq_exit", "softirq_exit")?;
            attach(ebpf, "softirq_entry", "softirq_entry")?;
        }
        if tracing == IrqTracing::Time || tracing == IrqTracing::Track && sees_hardirqs {
            attach(ebpf, "hardirq_exit", "irq_handler_exit")?;
            attach(ebpf, "device_entry", "irq_handler_entry")?;
            for (name, _) in SYSTEM_VECTORS {
                // Which of them exist depends on how the kernel was built.
                if attach(ebpf, "hardirq_exit", &format!("{name}_exit")).is_ok() {
                    attach(ebpf, "system_entry", &format!("{name}_entry"))?;
                }
            }
        }
        let mut take = |name| take_map(ebpf, name);
        Ok(Self { on: take("TIMING")?.try_into()?, times: take("HANDLERS")?.try_into()? })
    }

    pub fn set_timing(&mut self, on: bool) {
        // Writing an existing element of an array map cannot fail.
        let _ = self.on.set(0, u32::from(on), 0);
    }

    /// Returns the handlers that ran on the sampled CPUs, the one with the most time first.
    pub fn handlers(&self, is_sampled: impl Fn(u32) -> bool) -> Vec<Handler> {
        let (possible, mut by_name) = (cpus::possible().unwrap_or_default(), BTreeMap::new());
        for (key, on_each_cpu) in self.times.iter().flatten() {
            let sum: &mut HandlerTimes = by_name.entry(describe(key)).or_default();
            for (_, bytes) in
                possible.iter().zip(on_each_cpu.iter()).filter(|(cpu, _)| is_sampled(*cpu))
            {
                let times: HandlerTimes = bytemuck::pod_read_unaligned(bytes);
                sum.count += times.count;
                sum.nanoseconds += times.nanoseconds;
                sum.longest = sum.longest.max(times.longest);
            }
        }
        let handler = |((kind, name), times): ((HandlerKind, String), HandlerTimes)| Handler {
            kind,
            name,
            count: times.count,
            seconds: times.nanoseconds as f64 / 1e9,
            longest_seconds: times.longest as f64 / 1e9,
        };
        let mut handlers: Vec<Handler> =
            by_name.into_iter().map(handler).filter(|handler| handler.count > 0).collect();
        handlers.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        handlers
    }
}

fn describe(key: u32) -> (HandlerKind, String) {
    let number = key & ((1 << irq_kind::SHIFT) - 1);
    let (kind, name) = match key >> irq_kind::SHIFT {
        irq_kind::SOFTIRQ => (
            HandlerKind::Softirq,
            Vector::numbered(number as u8).map(|vector| vector.name().to_owned()),
        ),
        irq_kind::SYSTEM => {
            let known = SYSTEM_VECTORS.iter().find(|(_, vector)| *vector == number);
            (HandlerKind::Hardirq, known.map(|(name, _)| (*name).to_owned()))
        }
        _ => (HandlerKind::Hardirq, device_name(number)),
    };
    (kind, name.unwrap_or_else(|| format!("irq {number}")))
}

fn device_name(line: u32) -> Option<String> {
    let names = crate::procfs::read(&format!("/sys/kernel/irq/{line}/actions"))?;
    Some(names.trim().to_owned()).filter(|names| !names.is_empty())
}
