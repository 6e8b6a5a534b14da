//! Completes what a profile says of its recording, with the warnings that follow from it.

use bpfprof_linux::capture::{Capture, Totals};
use bpfprof_linux::os::{limits, threads};
use bpfprof_linux::preflight::{self, MAX_RATE_SYSCTL};
use bpfprof_profile::text::count;
use bpfprof_profile::{Overhead, Profile, Rate, Recording, SampleType, Warning};

/// The kernel counts busy time in ticks, so less than this says too little of the speed of the CPUs.
const MIN_BUSY_NANOSECONDS: u64 = 100_000_000;

/// What the earlier profiles of a session have said already.
pub struct Reported {
    pub totals: Totals,
    /// The host's highest sample rate.
    max_rate: i64,
}

impl Reported {
    pub fn new() -> Self {
        Self {
            totals: Totals::default(),
            max_rate: preflight::sysctl(MAX_RATE_SYSCTL).unwrap_or(0),
        }
    }
}

/// Adds what the recorder does not know: the settings in `common`, and the losses since those that
/// were last `reported`.
pub fn describe(
    profile: &mut Profile,
    common: &Recording,
    capture: &Capture,
    reported: &mut Reported,
) {
    let (recorded, all) = (std::mem::take(&mut profile.recording), capture.totals());
    let new = reported.totals.advance_to(all);
    let in_bpf = Overhead { cpu_seconds: all.bpf_nanoseconds as f64 / 1e9, peak_rss_bytes: 0 };
    let is_known = |sample_type: &SampleType| {
        ![SampleType::RetainedObjects, SampleType::RetainedBytes].contains(sample_type)
            || recorded.has_sample_type(*sample_type)
    };
    let sample_types = common.sample_types.iter().filter(is_known).collect();
    let recording = &mut profile.recording;
    *recording = Recording {
        start_unix_nanoseconds: recorded.start_unix_nanoseconds,
        duration_nanoseconds: recorded.duration_nanoseconds,
        lost_samples: new.dropped + new.skipped + new.throttled + new.multiplexed,
        cycles_per_nanosecond: (new.busy_nanoseconds >= MIN_BUSY_NANOSECONDS && new.cycles > 0)
            .then(|| new.cycles as f64 / new.busy_nanoseconds as f64),
        handlers: common.handlers.as_ref().map(|_| capture.handlers()),
        throttled_seconds: recorded.throttled_seconds,
        sample_types,
        allocation_probes: recorded.allocation_probes,
        merged: recorded.merged,
        unwind_errors: recorded.unwind_errors,
        runtimes: recorded.runtimes,
        attached: recorded.attached,
        overhead: recorded.overhead.map(|workers| workers + in_bpf),
        warnings: [&capture.notices[..], &common.warnings, &recorded.warnings].concat(),
        ..common.clone()
    };
    recording.warnings.extend(loss_warnings(&new, recording));
    if let Err(lowered) = preflight::check_rate_kept(reported.max_rate) {
        recording.warnings.push(lowered.as_warning("sample-rate-lowered"));
        reported.max_rate = Reported::new().max_rate;
    }
    recording.warnings.extend(limits::take_hit_limits().map(|limit| {
        let limit = limit.to_string().replace("\n ", ";");
        Warning::new(
            "resource-limit",
            format!("some stacks may be broken or lack names, because of {limit}"),
        )
    }));
    recording.warnings.extend(threads::first_panic().map(|panic| {
        Warning::new("internal-error", format!("the recording ended early, because {panic}"))
    }));
    let measures_time = recording.is_clock() || recording.event_name() == "cycles";
    if recording.handlers.is_none() && !recording.sees_hardirqs && measures_time {
        let message = "hardirq time is not visible to this event, and falls on the code that runs next; --irq-times measures it";
        recording.warnings.push(Warning::new("hardirq-not-visible", message));
    }
    recording.warnings.extend(throttling_warning(recording.throttled_seconds));
    if !recording.merged.is_empty() {
        let merged = recording.merged.join(", ");
        let message = format!(
            "some detail was merged to bound memory ({merged}); totals are exact, and a shorter recording or a higher --memory-limit keeps more detail"
        );
        recording.warnings.push(Warning::new("detail-merged", message));
    }
    if profile.rows.is_empty() {
        recording.warnings.push(Warning::new("no-samples", match recording.has_target {
                _ if recording.counts_hits() => "no samples: the event never happened, or less often than -c asks",
                _ if recording.has_warning(Warning::CHILDREN_LEFT_OUT) => "no samples: the target leaves the work to its children",
                true => "no samples: the target was asleep, ended too soon, or matched nothing; record longer, or raise -F",
                false => "no samples: the CPUs were idle, or the event never happened; --idle keeps the idle loop",
            }));
    }
}

pub fn throttling_warning(seconds: Option<f64>) -> Option<Warning> {
    let seconds = seconds.filter(|seconds| *seconds > 0.0)?;
    let message = format!(
        "the target was throttled by its CPU limit for {seconds:.2} s, which no CPU sample shows; raise the limit, or run fewer threads"
    );
    Some(Warning::new("throttled", message))
}

fn loss_warnings(totals: &Totals, recording: &Recording) -> impl Iterator<Item = Warning> + use<> {
    let fewer = match recording.rate {
        // bpfprof was saturated at the rate that got through, so the advised period gives a tenth of that rate.
        Rate::Period(period) => {
            let excess = totals.runs.div_ceil(totals.runs.saturating_sub(totals.dropped).max(1));
            format!("sample fewer, as with -c {}", period.saturating_mul(10 * excess))
        }
        Rate::Frequency(_) if recording.allocation_probes.is_some() => {
            "lower -F, give --alloc a larger size".into()
        }
        Rate::Frequency(_) => "lower -F".into(),
    };
    let dropped = format!(
        "{} samples came faster than they could be taken, and were lost; {fewer}, or give bpfprof more CPU",
        count(totals.dropped)
    );
    let due = count(totals.runs + totals.skipped + totals.throttled + totals.multiplexed);
    let throttled = match totals.throttled {
        0 => String::new(),
        some => format!("it throttled the event for about {}, and for the rest ", count(some)),
    };
    let skipped = format!(
        "the kernel skipped {} of {due} samples, of any task: {throttled}BPF maps were being updated or the hypervisor paused a CPU; a lower -F or a larger -c may help",
        count(totals.skipped + totals.throttled)
    );
    let multiplexed = format!(
        "about {} of {due} samples, of any task, are missing because other perf events had the CPU's counters; stop the other tool, or use -e cpu-clock",
        count(totals.multiplexed)
    );
    let untracked_switches = format!(
        "{} switches were of threads past the limit of 32,768, whose time off the CPU is missing; select fewer",
        count(totals.untracked_switches)
    );
    let lost_records = format!(
        "{} records other than samples found their buffer full, so some stacks are broken, or lack their runtime's frames or their container; {fewer}, or give bpfprof more CPU",
        count(totals.lost_records)
    );
    [
        (totals.lost_records, "lost-records", lost_records),
        (totals.untracked_switches, "too-many-threads", untracked_switches),
        (totals.dropped, "lost-samples", dropped),
        (totals.skipped + totals.throttled, "skipped-samples", skipped),
        (totals.multiplexed, "multiplexed", multiplexed),
    ]
    .into_iter()
    .filter(|(samples, ..)| *samples > 0)
    .map(|(_, code, message)| Warning::new(code, message))
}
