//! A perf event that each CPU counts: how it is spelled, and how it is opened.

use std::borrow::Cow;
use std::path::Path;
use std::str::FromStr;
use std::{fmt, io};

use anyhow::{Result, ensure};
use bpfprof_profile::text::nearest;
use bpfprof_profile::{Rate, Warning};
use perf_event_open_sys::bindings as sys;
use rustix::thread::CapabilitySet;

use super::names::{self, EventCode};
use super::pmu;
use crate::capture::perf::{self, PerfEvent};
use crate::preflight::{self, PreflightError};

const HARDWARE: u32 = sys::PERF_TYPE_HARDWARE;
const SOFTWARE: u32 = sys::PERF_TYPE_SOFTWARE;

/// The kernel never fires a clock more often than this, in nanoseconds, whatever period it reports.
const MIN_CLOCK_PERIOD: u64 = 10_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Counter {
    code: EventCode,
    user: bool,
    kernel: bool,
    pub precise: bool,
}

/// One way to open an event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attempt {
    pmu: u32,
    /// Above 0, the event is free of skid.
    precision: u64,
    excludes_guests: bool,
}

pub fn are_modifiers(letters: &str) -> bool {
    letters.chars().all(|letter| "ukp:".contains(letter))
}

fn explain_unknown(name: &str) -> String {
    let near = nearest(name, names::all().into_iter().map(|(name, _)| name));
    let others = "a tracepoint is GROUP:NAME, as in syscalls:sys_enter_fsync, and a function uprobe:FILE:SYMBOL";
    match near.is_empty() {
        true => format!(
            "the events are those of `perf list`, such as cycles, cpu-clock and page-faults; {others}"
        ),
        false => format!("the nearest events are {}; {others}", near.join(", ")),
    }
}

impl FromStr for Counter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (code, modifiers) = match text.rfind('/') {
            Some(end) => (pmu::event(Path::new(pmu::DEVICES), &text[..=end])?, &text[end + 1..]),
            None => {
                let (name, modifiers) = text.split_once(':').unwrap_or((text, ""));
                (names::find(name).ok_or_else(|| explain_unknown(name))?, modifiers)
            }
        };
        if !are_modifiers(modifiers) {
            return Err(
                "the modifiers are :u (user only), :k (kernel only) and :p (least skid)".into()
            );
        }
        let [user, kernel, precise] = ['u', 'k', 'p'].map(|modifier| modifiers.contains(modifier));
        Ok(Self { code, user: user || !kernel, kernel: kernel || !user, precise })
    }
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let modifiers = [(!self.kernel, 'u'), (!self.user, 'k'), (self.precise, 'p')];
        let modifiers: String =
            modifiers.iter().filter(|(on, _)| *on).map(|(_, letter)| letter).collect();
        write!(f, "{}{}{modifiers}", self.code.name, if modifiers.is_empty() { "" } else { ":" })
    }
}

impl Counter {
    const fn plain(name: &'static str, kind: u32, number: u32) -> Self {
        let code = EventCode { name: Cow::Borrowed(name), kind, config: [number as u64, 0, 0] };
        Self { code, user: true, kernel: true, precise: false }
    }

    pub const CYCLES: Self = Self::plain("cycles", HARDWARE, sys::PERF_COUNT_HW_CPU_CYCLES);
    pub const CLOCK: Self = Self::plain("cpu-clock", SOFTWARE, sys::PERF_COUNT_SW_CPU_CLOCK);

    pub(crate) fn is_clock(&self) -> bool {
        self.code.kind == SOFTWARE && self.code.config[0] <= sys::PERF_COUNT_SW_TASK_CLOCK.into()
    }

    /// Whether the event exists on a CPU. That of a named PMU may not, where there are several kinds of core.
    pub fn counts_on(&self, cpu: u32) -> bool {
        self.code
            .name
            .split_once('/')
            .is_none_or(|(name, _)| pmu::has_cpu(Path::new(pmu::DEVICES), name, cpu))
    }

    pub(crate) fn samples_both_modes(&self) -> bool {
        self.user && self.kernel
    }

    pub(crate) fn is_all_cycles(&self) -> bool {
        self.code == Self::CYCLES.code && self.samples_both_modes()
    }

    pub(crate) fn is_hardware(&self) -> bool {
        self.code.kind != SOFTWARE
    }

    /// Whether a sample can land in a hard interrupt handler. Only an NMI can interrupt one, and
    /// arm64 uses NMIs only if it is booted with an option.
    pub fn sees_hardirqs(&self) -> bool {
        let pseudo_nmi = || {
            let options = std::fs::read_to_string("/proc/cmdline").unwrap_or_default();
            options.split_whitespace().any(|option| option == "irqchip.gicv3_pseudo_nmi=1")
        };
        self.is_hardware() && (cfg!(target_arch = "x86_64") || pseudo_nmi())
    }

    /// Returns the ways in which to try to open the event, the best first.
    fn attempts(&self, own_pmu: Option<u32>, is_arm64: bool) -> Vec<Attempt> {
        // An arm64 PMU accepts any precision, and has none.
        let most_precise = if self.precise && !(is_arm64 && self.is_hardware()) { 3 } else { 0 };
        let mut attempts = Vec::new();
        // Before 6.6, arm64 refuses to be told the PMU, and finds the CPU's own by itself.
        for pmu in own_pmu.into_iter().chain([0]) {
            for precision in (0..=most_precise).rev() {
                // Some PMUs, such as Apple's, cannot count in a guest and refuse to be asked to.
                let choices = [false, true].into_iter().take(1 + usize::from(self.is_hardware()));
                attempts.extend(choices.map(|excludes_guests| Attempt {
                    pmu,
                    precision,
                    excludes_guests,
                }));
            }
        }
        attempts
    }

    /// Opens the event, not yet enabled. Also returns the way that worked.
    pub fn open(&self, rate: Rate, cpu: u32) -> io::Result<(PerfEvent, Attempt)> {
        let EventCode { kind, config: [number, config1, config2], .. } = self.code;
        let own_pmu = [HARDWARE, sys::PERF_TYPE_HW_CACHE]
            .contains(&kind)
            .then(|| pmu::of_cpu(Path::new(pmu::DEVICES), cpu))
            .flatten();
        let mut result = Err(io::ErrorKind::NotFound.into());
        for attempt in self.attempts(own_pmu, cfg!(target_arch = "aarch64")) {
            let Attempt { pmu, precision, excludes_guests } = attempt;
            let mut attributes = perf::with_config(
                perf::attributes(kind, 0),
                [u64::from(pmu) << 32 | number, config1, config2],
            );
            attributes.set_exclude_guest(excludes_guests.into());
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
            result = PerfEvent::open(attributes, cpu).map(|event| (event, attempt));
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Turns an error of `perf_event_open` into its cause and its fix.
    pub fn explain(&self, error: io::Error) -> PreflightError {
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
    requested: Option<&Counter>,
    rate: Rate,
    cpus: &[u32],
    notices: &mut Vec<Warning>,
) -> Result<Counter> {
    let has_cycles = || cpus.iter().all(|cpu| Counter::CYCLES.open(rate, *cpu).is_ok());
    let event = requested
        .cloned()
        .unwrap_or_else(|| if has_cycles() { Counter::CYCLES } else { Counter::CLOCK });
    ensure!(
        !(event.is_clock() && matches!(rate, Rate::Period(..MIN_CLOCK_PERIOD))),
        "the period of {event} is in nanoseconds, and at least {MIN_CLOCK_PERIOD}\n  use -F, or a larger -c"
    );
    let (_, attempt) = event
        .open(rate, cpus.iter().copied().find(|cpu| event.counts_on(*cpu)).unwrap_or(cpus[0]))
        .map_err(|error| event.explain(error))?;
    let exact = attempt.precision > 0;
    if attempt.excludes_guests && Path::new("/dev/kvm").exists() {
        let message = format!(
            "this CPU cannot sample {event} while it runs a KVM guest, so that time is missing; -e cpu-clock shows it"
        );
        notices.push(Warning::new("guest-not-visible", message));
    }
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
    Ok(Counter { precise: exact, ..event })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modifiers_combine() {
        let spelled = ["cycles:u", "cycles:uk", "instructions:ppp", "cycles:p:k"];
        let shown = spelled.map(|text| text.parse::<Counter>().unwrap().to_string());
        assert_eq!(shown, ["cycles:u", "cycles", "instructions:p", "cycles:kp"]);
        assert!("cycle".parse::<Counter>().unwrap_err().contains("nearest events are cycles"));
        assert!("cycles:x".parse::<Counter>().unwrap_err().contains(":u"));
    }

    #[test]
    fn guests_are_given_up_before_precision_and_arm64_has_no_precision() {
        let attempts = |text: &str, is_arm64| {
            let attempts = text.parse::<Counter>().unwrap().attempts(None, is_arm64);
            Vec::from_iter(
                attempts.iter().map(|attempt| (attempt.precision, attempt.excludes_guests)),
            )
        };
        assert_eq!(attempts("cycles:p", false)[..3], [(3, false), (3, true), (2, false)]);
        assert_eq!(attempts("cycles:p", true), [(0, false), (0, true)]);
        assert_eq!(attempts("cpu-clock", true), [(0, false)]);
    }
}
