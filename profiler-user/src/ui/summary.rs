//! The few lines that end a recording.

use bpfprof_formats::Drawing;
use bpfprof_formats::summary::{Heap, OffCpu, Summary, most_important};
use bpfprof_profile::text::{bytes, count, percent, percent_of, printable, ratio, time};
use bpfprof_profile::view::{FoldedStacks, ViewOptions, hottest};
use bpfprof_profile::waits::report::WaitReport;
use bpfprof_profile::{HandlerKind, SampleType, Value, Warning};

use super::{Style, styled};

const HOTTEST: usize = 5;
/// How many of the places that block are named, and by how many frames.
const PLACES: usize = 3;
const FRAMES: usize = 4;
/// The last 50 ms of a process that exits may be missing from the CPU time of the target.
const MIN_CPU_SECONDS_FOR_SHARE: f64 = 0.25;

/// Prints the summary, so that it ends with the answer and the warning that matters most. The other warnings come
/// first, but for those that were already `shown` as notices at the start.
pub fn print(
    drawing: &Drawing,
    summary: &Summary,
    view: &FoldedStacks,
    written: &[String],
    shown: &[Warning],
) {
    let (first, others) = most_important(&summary.warnings);
    for warning in others.into_iter().filter(|warning| !shown.contains(warning)) {
        log::info!("{}", warning.message);
    }
    super::say(&text(drawing, summary, view, written));
    first.iter().for_each(|warning| super::warn(&warning.message));
}

fn text(drawing: &Drawing, summary: &Summary, view: &FoldedStacks, written: &[String]) -> String {
    let recording = &drawing.stored.unwrap_or(&drawing.profile).recording;
    let heading = format!("Sampled {}: {}", recording.target, recording.describe_sampling());
    let mut lines = vec![styled(Style::Bold, &printable(&heading))];
    let mut row =
        |label: &str, text: String| lines.push(format!("  {label:<10} {}", printable(&text)));
    let share = |share: Option<f64>| share.map_or("not visible".to_owned(), percent);

    // The kernel cannot say whose samples it left out.
    let counts_others = recording.has_target
        && ["skipped-samples", "multiplexed"].into_iter().any(|code| recording.has_warning(code));
    let whose = if counts_others { ", of this target or of other tasks" } else { "" };
    row(
        "samples",
        format!("{}, {} lost{whose}", count(summary.samples), count(summary.lost_samples)),
    );
    if summary.samples > 0 {
        let shares = &summary.shares;
        row(
            "shares",
            shares.named().map(|(mode, part)| format!("{mode} {}", share(part))).join(", "),
        );
        if let Some(interrupts) = summary.target_interrupt_share {
            let kind = if shares.hardirq.is_some() { "interrupts" } else { "softirqs" };
            row("target", format!("{} of its time on the CPU went to {kind}", percent(interrupts)));
        }
        if let Some(guests) = summary.guest_share.filter(|share| *share > 0.0) {
            row("guests", format!("{} was in KVM guests, and counts as user", percent(guests)));
        }
        for (rank, container) in summary.containers.iter().take(HOTTEST).enumerate() {
            row(
                if rank == 0 { "containers" } else { "" },
                format!("{:>6} {}", percent(container.share), container.name),
            );
        }
        let (complete, named) = (share(summary.complete_stacks), share(summary.named_frames));
        let leaves = share(summary.symbolized_leaves);
        row(
            "quality",
            format!(
                "{leaves} of leaves symbolized, {complete} of stacks complete, {named} of frames symbolized"
            ),
        );
        for (rank, runtime) in summary.runtimes.iter().take(HOTTEST).enumerate() {
            let name =
                format!("{} {}", runtime.name, runtime.version.as_deref().unwrap_or_default());
            let (samples, with_frames) = (count(runtime.samples), share(runtime.script_frames));
            row(
                if rank == 0 { "runtimes" } else { "" },
                format!("{}: {with_frames} of {samples} samples have its frames", name.trim_end()),
            );
        }
    }
    for (rank, handler) in summary.interrupts.iter().flatten().take(2 * HOTTEST).enumerate() {
        let kind = if handler.kind == HandlerKind::Softirq { "softirq" } else { "hardirq" };
        let (total, longest) = (handler.seconds * 1e3, handler.longest_seconds * 1e6);
        let text = format!(
            "{total:>9.2} ms {kind} {}: {} times, longest {longest:.0} µs",
            handler.name,
            count(handler.count)
        );
        row(if rank == 0 { "interrupts" } else { "" }, text);
    }
    if !summary.attached.is_empty() {
        let each =
            summary.attached.iter().map(|process| format!("{} {}", process.runtime, process.pid));
        row("attached", Vec::from_iter(each).join(", "));
    }
    if !summary.runtime_env.is_empty() {
        row("set", summary.runtime_env.join(", "));
    }
    if let Some(cost) = summary.overhead {
        row(
            "overhead",
            format!(
                "{:.2} s of CPU, {} MiB of memory",
                cost.cpu_seconds,
                cost.peak_rss_bytes.div_ceil(1 << 20)
            ),
        );
    }
    if !written.is_empty() {
        row("wrote", written.join(", "));
    }
    if let Some(cpus) = summary.cpus_used.filter(|_| summary.samples > 0) {
        row("used", format!("{cpus:.2} CPUs"));
    }
    let total = view.total();
    for (rank, (name, own)) in hottest(view, HOTTEST).into_iter().enumerate() {
        let name: String = name.chars().take(100).collect();
        row(
            if rank == 0 { "hottest" } else { "" },
            format!("{:>6} {name}", share(ratio(own, total))),
        );
    }
    if let Some(off) = &summary.off_cpu {
        off_cpu_rows(off, drawing, &mut row);
    }
    if let Some(heap) = &summary.heap {
        heap_rows(heap, drawing, &mut row);
    }
    lines.join("\n")
}

fn off_cpu_rows(off: &OffCpu, drawing: &Drawing, mut row: impl FnMut(&str, String)) {
    let describe = |whole: f64, what: &str, part: f64, which: &str| {
        let [whole, part_text] = [whole, part].map(|seconds| time((seconds * 1e9) as u64));
        if part > 0.0 {
            format!("{whole} {what} ({part_text} {which})")
        } else {
            format!("{whole} {what}")
        }
    };
    let asleep =
        describe(off.sleeping_seconds, "asleep", off.uninterruptible_seconds, "uninterruptible");
    let runnable =
        describe(off.waiting_seconds, "waiting for a CPU", off.throttled_seconds, "throttled");
    let complete = off
        .complete_stacks
        .map_or(String::new(), |share| format!(", {} in complete stacks", percent(share)));
    row("off-cpu", format!("{asleep}, {runnable}{complete}"));
    let report = WaitReport::of(&drawing.profile, &drawing.options);
    for (rank, place) in report.places.iter().take(PLACES).enumerate() {
        row(
            if rank == 0 { "waits" } else { "" },
            format!("{:>6} {} in {}", time(place.total), place.state.name(), chain(&place.stack)),
        );
        if let Some(((name, stack), ended)) = place.wakers.first() {
            row(
                "",
                format!(
                    "       {} woken by {name}: {}",
                    percent_of(*ended, place.total),
                    chain(stack)
                ),
            );
        }
    }
    let throughout = report.waits.iter().filter(|wait| wait.place.is_none()).count() as u64;
    if throughout > 0 {
        row("", format!("{} of the threads slept throughout", count(throughout)));
    }
    row("", "`bpfprof report PROFILE --view waits` lists the waits, and --value off-cpu or wall draws them".into());
}

fn heap_rows(heap: &Heap, drawing: &Drawing, mut row: impl FnMut(&str, String)) {
    let probes = &heap.probes;
    let complete = heap
        .complete_stacks
        .map_or(String::new(), |share| format!(", {} in complete stacks", percent(share)));
    let complete = complete + if probes.paused_seconds > 0.0 { "; partly an estimate" } else { "" };
    let allocated =
        format!("{} from {} samples{complete}", bytes(heap.allocated_bytes), count(probes.samples));
    let retained = heap
        .retained_bytes
        .map_or("unknown".into(), |retained| format!("{} was never freed", bytes(retained)));
    for (sample_type, text) in
        [(SampleType::AllocatedBytes, allocated), (SampleType::RetainedBytes, retained)]
    {
        let value = Value::Of(sample_type);
        row(value.name(), text);
        let view = FoldedStacks::of(
            &drawing.profile,
            &ViewOptions { value, reverse: false, ..drawing.options.clone() },
        );
        let mut by_caller = std::collections::BTreeMap::<_, u64>::new();
        for (frames, weight) in &view.stacks {
            let names =
                frames.iter().rev().map(|id| &view.frames[*id]).filter(|frame| frame.is_code());
            *by_caller
                .entry(chain(&Vec::from_iter(names.take(FRAMES).map(|frame| frame.name.clone()))))
                .or_default() += weight;
        }
        let mut by_caller = Vec::from_iter(by_caller);
        by_caller.sort_by_key(|(_, weight)| std::cmp::Reverse(*weight));
        by_caller
            .iter()
            .take(PLACES)
            .for_each(|(chain, weight)| row("", format!("{:>7} {chain}", bytes(*weight))));
    }
    let [cost, cpu] =
        [probes.probe_seconds, probes.target_cpu_seconds].map(|seconds| (seconds * 1e9) as u64);
    let places = Vec::from_iter(probes.allocators.iter().map(String::as_str)).join(", ");
    if !places.is_empty() {
        let share =
            ratio(cost, cpu).filter(|_| probes.target_cpu_seconds >= MIN_CPU_SECONDS_FOR_SHARE);
        let share = share.map_or(String::new(), |share| {
            format!(", {} of the target's CPU time", percent(share))
        });
        row(
            "probes",
            format!("{} hits in {places} took {}{share}", count(probes.probe_hits), time(cost)),
        );
    }
}

/// Names the first frames of a stack, innermost first.
fn chain(frames: &[String]) -> String {
    frames[..frames.len().min(FRAMES)].join(" < ").chars().take(100).collect()
}
