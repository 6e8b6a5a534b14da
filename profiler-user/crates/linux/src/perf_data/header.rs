//! Chooses the event of a `perf.data` file, and describes how it was sampled.

use anyhow::{Context, Result, ensure};
use bpfprof_profile::text::printable;
use bpfprof_profile::{CallGraph, Rate};
use linux_perf_data::{AttributeDescription, PerfFile};
use linux_perf_event_reader::{
    AttrFlags, PerfEventType, SampleFormat, SamplingPolicy, SoftwareCounterType,
};
use profiler_ebpf::abi::MAX_KERNEL_FRAMES;

use super::records::Header;

const MAX_OTHER_EVENTS: usize = 16;

/// Returns the header, and for each of the file's attributes, whether its samples are read. A CPU with two kinds of
/// cores has an attribute for each kind.
pub fn describe(file: &PerfFile, wanted: Option<&str>) -> Result<(Header, Vec<bool>)> {
    let attributes = file.event_attributes();
    let names = Vec::from_iter(attributes.iter().map(sampled_event));
    let mut events =
        Vec::from_iter(indexmap::IndexSet::<_>::from_iter(names.iter().flatten().cloned()));
    let name = events
        .first()
        .context("it has no sampled event\n  give a file that `perf record` wrote")?;
    let name = wanted.map_or_else(|| name.clone(), str::to_owned);
    events.truncate(MAX_OTHER_EVENTS);
    let is_chosen = Vec::from_iter(names.iter().map(|event| event.as_ref() == Some(&name)));
    let index = is_chosen.iter().position(|is_chosen| *is_chosen).with_context(|| {
        format!("it has no event {name}\n  give --value one of {}", events.join(", "))
    })?;
    events.retain(|event| *event != name);

    let text =
        |field: Result<Option<&str>, _>| field.map(|text| printable(text.unwrap_or_default()));
    let (attribute, architecture) = (&attributes[index].attr, text(file.arch())?);
    ensure!(
        ["x86_64", "aarch64", ""].contains(&&*architecture),
        "it was recorded on {architecture}, and bpfprof knows x86-64 and arm64\n  run `perf script -i FILE | bpfprof report -`"
    );
    let has = |part| attribute.sample_format.contains(part);
    let call_graph = if has(SampleFormat::STACK_USER | SampleFormat::REGS_USER) {
        CallGraph::Dwarf { stack_bytes: attribute.sample_stack_user }
    } else if has(SampleFormat::CALLCHAIN)
        && !attribute.flags.contains(AttrFlags::EXCLUDE_CALLCHAIN_USER)
    {
        CallGraph::FramePointers
    } else {
        CallGraph::None
    };
    let sees_kernel = !attribute.flags.contains(AttrFlags::EXCLUDE_KERNEL);
    let modifier = match (sees_kernel, attribute.flags.contains(AttrFlags::EXCLUDE_USER)) {
        _ if matches!(attribute.type_, PerfEventType::Tracepoint(_)) => "",
        (false, _) => ":u",
        (true, true) => ":k",
        (true, false) => "",
    };
    let header = Header {
        host: text(file.hostname())?,
        kernel: text(file.os_release())?,
        event: name + modifier,
        other_events: events,
        rate: match attribute.sampling_policy {
            SamplingPolicy::Frequency(hertz) => Rate::Frequency(hertz),
            SamplingPolicy::Period(period) => Rate::Period(period.get()),
            SamplingPolicy::NoSampling => Rate::default(),
        },
        call_graph,
        max_frames: match attribute.sample_max_stack {
            _ if !has(SampleFormat::CALLCHAIN) => 1,
            0 => MAX_KERNEL_FRAMES,
            frames => frames.into(),
        },
        has_cpus: has(SampleFormat::CPU),
        sees_kernel,
        // Only x86-64 is known to sample a hardware counter by an NMI.
        sees_hardirqs: architecture == "x86_64"
            && !matches!(attribute.type_, PerfEventType::Software(_)),
        architecture,
    };
    Ok((header, is_chosen))
}

/// Returns `None` for an event that only carries the records of processes, or that only counts.
fn sampled_event(description: &AttributeDescription) -> Option<String> {
    let attribute = &description.attr;
    let name = match (&attribute.type_, attribute.sampling_policy) {
        (PerfEventType::Software(SoftwareCounterType::Dummy), _)
        | (_, SamplingPolicy::NoSampling) => return None,
        (PerfEventType::Software(SoftwareCounterType::CpuClock), _) => "cpu-clock",
        (PerfEventType::Software(SoftwareCounterType::TaskClock), _) => "task-clock",
        _ => plain_name(description.name().unwrap_or("an unnamed event")),
    };
    Some(printable(name))
}

/// Removes the modifiers and the terms from perf's name for an event, and the kind of core from a generic event's.
fn plain_name(name: &str) -> &str {
    let are_modifiers =
        |letters: &str| letters.chars().all(|letter| "ukhIGHpPSDWeb".contains(letter));
    match Vec::from_iter(name.split('/'))[..] {
        [pmu, event, _] if pmu.starts_with("cpu") && !event.contains('=') && !pmu.contains('-') => {
            plain_name(event)
        }
        [event, terms, _]
            if terms.starts_with("period=")
                || terms.starts_with("freq=")
                || terms.starts_with("call-graph=") =>
        {
            event
        }
        [_, _, modifiers] => name.strip_suffix(modifiers).unwrap_or(name),
        _ => name
            .rsplit_once(':')
            .filter(|(_, letters)| are_modifiers(letters))
            .map_or(name, |(event, _)| event),
    }
}

#[test]
fn an_event_has_the_name_that_a_recording_would_give_it() {
    for (theirs, ours) in [
        ("cycles:Pu", "cycles"),
        ("cpu_core/cycles/P", "cycles"),
        ("cpu_atom/cycles:P/", "cycles"),
        ("page-faults/period=10/u", "page-faults"),
        ("cpu/event=0x3c/pp", "cpu/event=0x3c/"),
        ("sched:sched_switch", "sched:sched_switch"),
    ] {
        assert_eq!(plain_name(theirs), ours);
    }
}
