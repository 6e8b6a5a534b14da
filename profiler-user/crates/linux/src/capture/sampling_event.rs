//! The event that drives sampling: how `-e` spells it and how it is opened.

use std::path::Path;
use std::str::FromStr;
use std::{fmt, io};

use anyhow::{Result, ensure};
use bpfprof_profile::{Rate, Warning};
use perf_event_open_sys::bindings as sys;
use profiler_ebpf::abi::CpuCounters;
use rustix::thread::CapabilitySet;

use super::perf::{self, PerfEvent};
use super::pmu;
use crate::preflight::{self, PreflightError};

const HARDWARE: u32 = sys::PERF_TYPE_HARDWARE;
const SOFTWARE: u32 = sys::PERF_TYPE_SOFTWARE;

/// Each event's name, type and number.
const EVENTS: [(&str, u32, u32); 7] = [
    ("cycles", HARDWARE, sys::PERF_COUNT_HW_CPU_CYCLES),
    ("cpu-clock", SOFTWARE, sys::PERF_COUNT_SW_CPU_CLOCK),
    ("instructions", HARDWARE, sys::PERF_COUNT_HW_INSTRUCTIONS),
    ("cache-misses", HARDWARE, sys::PERF_COUNT_HW_CACHE_MISSES),
    ("branch-misses", HARDWARE, sys::PERF_COUNT_HW_BRANCH_MISSES),
    ("page-faults", SOFTWARE, sys::PERF_COUNT_SW_PAGE_FAULTS),
    ("context-switches", SOFTWARE, sys::PERF_COUNT_SW_CONTEXT_SWITCHES),
];

/// The kernel never fires `cpu-clock` more often than this, in nanoseconds, whatever period it reports.
const MIN_CLOCK_PERIOD: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingEvent {
    event: (&'static str, u32, u32),
    user: bool,
    kernel: bool,
    pub precise: bool,
}

impl FromStr for SamplingEvent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, modifiers) = text.split_once(':').unwrap_or((text, ""));
        let event = EVENTS.into_iter().find(|event| event.0 == name);
        let event = event
            .ok_or_else(|| format!("the events are {}", EVENTS.map(|known| known.0).join(", ")))?;
        if modifiers.contains(|modifier| !"ukp:".contains(modifier)) {
            return Err(
                "the modifiers are :u (user only), :k (kernel only) and :p (least skid)".into()
            );
        }
        let [user, kernel, precise] = ['u', 'k', 'p'].map(|modifier| modifiers.contains(modifier));
        Ok(Self { event, user: user || !kernel, kernel: kernel || !user, precise })
    }
}

impl fmt::Display for SamplingEvent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let modifiers = [(!self.kernel, 'u'), (!self.user, 'k'), (self.precise, 'p')];
        let modifiers: String =
            modifiers.iter().filter(|(on, _)| *on).map(|(_, letter)| letter).collect();
        write!(f, "{}{}{modifiers}", self.event.0, if modifiers.is_empty() { "" } else { ":" })
    }
}

impl SamplingEvent {
    const fn plain(index: usize) -> Self {
        Self { event: EVENTS[index], user: true, kernel: true, precise: false }
    }

    pub const CYCLES: Self = Self::plain(0);
    pub const CLOCK: Self = Self::plain(1);

    fn is_clock(self) -> bool {
        self.event == Self::CLOCK.event
    }

    fn is_hardware(self) -> bool {
        self.event.1 == HARDWARE
    }

    /// Whether a sample can land in a hard interrupt handler. Only an NMI can interrupt one, and
    /// arm64 uses NMIs only if it is booted with an option.
    pub fn sees_hardirqs(self) -> bool {
        let pseudo_nmi = || {
            let options = std::fs::read_to_string("/proc/cmdline").unwrap_or_default();
            options.split_whitespace().any(|option| option == "irqchip.gicv3_pseudo_nmi=1")
        };
        self.is_hardware() && (cfg!(target_arch = "x86_64") || pseudo_nmi())
    }

    /// Opens the event, not yet enabled. Also returns whether it is free of skid.
    pub fn open(self, rate: Rate, cpu: u32) -> io::Result<(PerfEvent, bool)> {
        let (_, kind, number) = self.event;
        let own_pmu =
            self.is_hardware().then(|| pmu::of_cpu(Path::new(pmu::DEVICES), cpu)).flatten();
        // Before 6.6, arm64 refuses to be told the PMU, and finds the CPU's own by itself.
        let pmus = own_pmu.into_iter().chain([0]);
        let precisions = (0..=if self.precise { 3 } else { 0 }).rev();
        let mut result = Err(io::ErrorKind::NotFound.into());
        for (pmu, precision) in
            pmus.flat_map(|pmu| precisions.clone().map(move |precision| (pmu, precision)))
        {
            let mut attributes = perf::attributes(kind, u64::from(pmu) << 32 | u64::from(number));
            let (Rate::Frequency(amount) | Rate::Period(amount)) = rate;
            attributes.__bindgen_anon_1.sample_period = amount;
            attributes.set_freq(matches!(rate, Rate::Frequency(_)).into());
            attributes.set_disabled(1);
            attributes.set_exclude_user((!self.user).into());
            attributes.set_exclude_kernel((!self.kernel).into());
            attributes.set_precise_ip(precision);
            // `PERF_SAMPLE_PERIOD` stays off: with it, a software event ignores its period.
            if precision > 0 {
                // Without this, a program that asks for a stack may not attach to a precise event.
                attributes.sample_type = sys::PERF_SAMPLE_CALLCHAIN as u64;
            }
            result = PerfEvent::open(attributes, cpu).map(|event| (event, precision > 0));
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Returns how many samples the kernel skipped on a CPU, by comparing the event's own `count`
    /// with the periods that the BPF program saw.
    pub fn skipped(self, rate: Rate, count: u64, counters: &CpuCounters) -> u64 {
        let period = match rate {
            // The clock counts in both modes, whichever it samples.
            _ if self.is_clock() && !(self.user && self.kernel) => return 0,
            Rate::Period(period) => period,
            Rate::Frequency(hertz) if self.is_clock() => 1_000_000_000 / hertz,
            // The kernel varies the period of a software event widely, so its average says nothing.
            Rate::Frequency(_) if !self.is_hardware() || counters.runs == 0 => return 0,
            Rate::Frequency(_) => counters.periods / counters.runs,
        };
        // The period that is in progress has not produced its sample yet.
        (count.saturating_sub(counters.periods) / period.max(1)).saturating_sub(1)
    }

    /// Turns an error of `perf_event_open` into its cause and its fix.
    pub fn explain(self, error: io::Error) -> PreflightError {
        let paranoid = preflight::sysctl("kernel.perf_event_paranoid").unwrap_or(0);
        match error.raw_os_error() {
            Some(libc::EACCES | libc::EPERM)
                if paranoid > 2 && !preflight::has_capability(CapabilitySet::SYS_ADMIN) =>
            {
                PreflightError::new(
                    format!(
                        "kernel.perf_event_paranoid is {paranoid}, which lets only root open perf events"
                    ),
                    "use sudo, or lower it: sudo sysctl kernel.perf_event_paranoid=2",
                )
            }
            Some(libc::EACCES | libc::EPERM) => PreflightError::new(
                format!("a security policy or a memory limit refused a perf event: {error}"),
                "in a container, start it with --privileged; without root, raise `ulimit -l`",
            ),
            Some(libc::EMFILE) => PreflightError::new(
                "too many open files for this many CPUs",
                "raise the limit with `ulimit -n 65536`",
            ),
            _ if self.is_hardware() => PreflightError::new(
                format!("this machine cannot sample {self}: {error}"),
                "use -e cpu-clock, or give the virtual machine a PMU (QEMU: -cpu host,pmu=on)",
            ),
            _ => PreflightError::new(
                format!("cannot open the event {self}: {error}"),
                "boot a kernel built with CONFIG_PERF_EVENTS=y",
            ),
        }
    }
}

/// Returns the event that the user requested, or else `cycles` if every CPU has it, or else `cpu-clock`.
pub fn choose(
    requested: Option<SamplingEvent>,
    rate: Rate,
    cpus: &[u32],
    notices: &mut Vec<Warning>,
) -> Result<SamplingEvent> {
    let has_cycles = || cpus.iter().all(|cpu| SamplingEvent::CYCLES.open(rate, *cpu).is_ok());
    let event = requested
        .unwrap_or_else(|| if has_cycles() { SamplingEvent::CYCLES } else { SamplingEvent::CLOCK });
    ensure!(
        !(event.is_clock() && matches!(rate, Rate::Period(..MIN_CLOCK_PERIOD))),
        "the period of cpu-clock is in nanoseconds, and at least {MIN_CLOCK_PERIOD}\n  use -F, or a larger -c"
    );
    let (_, exact) = event.open(rate, cpus[0]).map_err(|error| event.explain(error))?;
    if requested.is_none() && event.is_clock() {
        notices.push(Warning::new(
            "no-pmu",
            "no hardware counters here, so sampling cpu-clock instead of cycles",
        ));
    }
    if event.precise && !exact {
        notices.push(Warning::new(
            "not-precise",
            format!("this CPU cannot sample {event} without skid, so :p is ignored"),
        ));
    }
    Ok(SamplingEvent { precise: exact, ..event })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modifiers_combine() {
        let spelled = ["cycles:u", "cycles:uk", "instructions:ppp", "cycles:p:k"];
        let shown = spelled.map(|text| text.parse::<SamplingEvent>().unwrap().to_string());
        assert_eq!(shown, ["cycles:u", "cycles", "instructions:p", "cycles:kp"]);
        assert!("cycle".parse::<SamplingEvent>().unwrap_err().contains("cpu-clock"));
        assert!("cycles:x".parse::<SamplingEvent>().unwrap_err().contains(":u"));
    }

    #[test]
    fn samples_that_never_ran_show_in_the_events_count() {
        let counters = CpuCounters { runs: 756, periods: 756_000_000, ..CpuCounters::default() };
        assert_eq!(
            SamplingEvent::CLOCK.skipped(Rate::Frequency(1000), 1_000_000_000, &counters),
            243
        );
        assert_eq!(SamplingEvent::CYCLES.skipped(Rate::Frequency(99), 757_900_000, &counters), 0);
    }
}
