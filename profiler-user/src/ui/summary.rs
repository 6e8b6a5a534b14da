//! The few lines that end a recording.

use bpfprof_formats::summary::Summary;
use bpfprof_profile::text::{count, percent, printable, ratio};
use bpfprof_profile::view::{FoldedStacks, hottest};
use bpfprof_profile::{HandlerKind, Profile, Warning};

use super::{Style, styled};

const HOTTEST: usize = 5;

/// Formats the summary. It leaves out the warnings that were already `shown` as notices at the
/// start.
pub fn text(
    profile: &Profile,
    summary: &Summary,
    view: &FoldedStacks,
    written: &[String],
    shown: &[Warning],
) -> String {
    let recording = &profile.recording;
    let heading = format!("Sampled {}: {}", recording.target, recording.describe_sampling());
    let mut lines = vec![styled(Style::Bold, &printable(&heading))];
    let mut row =
        |label: &str, text: String| lines.push(format!("  {label:<10} {}", printable(&text)));
    let share = |share: Option<f64>| share.map_or("not visible".to_owned(), percent);

    row("samples", format!("{}, {} lost", count(summary.samples), count(summary.lost_samples)));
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
        let total = view.total();
        for (rank, (name, own)) in hottest(view, HOTTEST).into_iter().enumerate() {
            let name: String = name.chars().take(100).collect();
            row(
                if rank == 0 { "hottest" } else { "" },
                format!("{:>6} {name}", share(ratio(own, total))),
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
    if let Some(off) = &summary.off_cpu {
        row(
            "off-cpu",
            format!(
                "{:.2} s asleep, {:.2} s waiting for a CPU; --value off-cpu or wall shows where",
                off.sleeping_seconds, off.waiting_seconds
            ),
        );
        row(
            "",
            "a thread counts once it leaves a CPU, so one that slept throughout does not".into(),
        );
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
    for warning in summary.warnings.iter().filter(|warning| !shown.contains(warning)) {
        lines.push(format!("{} {}", styled(Style::Yellow, "note:"), printable(&warning.message)));
    }
    lines.join("\n")
}
