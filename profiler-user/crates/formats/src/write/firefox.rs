//! The Firefox Profiler's processed format, with one track for each thread.

use std::io::Write;

use anyhow::Result;
use bpfprof_profile::text::printable;
use bpfprof_profile::view::{FoldedStacks, FrameKind};
use bpfprof_profile::{Profile, Value};
use flate2::Compression;
use flate2::write::GzEncoder;
use fxprof_processed_profile::{
    self as fx, CategoryColor, CpuDelta, FrameFlags, FrameInfo, Timestamp,
};
use rustc_hash::FxHashMap;

use super::{Drawing, FormatWriter};

pub const WRITER: FormatWriter = FormatWriter {
    is_binary: true,
    ignores: &["--inverted", "--reverse"],
    ..FormatWriter::new("firefox", ".firefox.json.gz", write)
};

fn write(drawing: &Drawing, out: &mut dyn Write) -> Result<()> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(&serde_json::to_vec(&convert(drawing))?)?;
    Ok(out.write_all(&gzip.finish()?)?)
}

fn convert(drawing: &Drawing) -> fx::Profile {
    // A weight is a whole number of intervals, to which most single waits would not come.
    let by_slice = drawing.options.value.has_waits().then(|| Profile {
        rows: drawing.profile.rows_by_slice(),
        ..Profile::clone(&drawing.profile)
    });
    let (profile, recording) =
        (by_slice.as_ref().unwrap_or(&drawing.profile), &drawing.profile.recording);
    let sum =
        |of: fn(&bpfprof_profile::Row) -> u64| profile.rows.iter().map(of).sum::<u64>().max(1);
    let mean_period = sum(|row| row.events()) as f64 / sum(|row| row.samples) as f64;
    let interval = fx::SamplingInterval::from_nanos(
        if recording.is_clock() && drawing.options.value == Value::CPU {
            mean_period as u64
        } else {
            1_000_000
        },
    );
    let start = fx::ReferenceTimestamp::from_millis_since_unix_epoch(
        recording.start_unix_nanoseconds as f64 / 1e6,
    );
    let mut out = fx::Profile::new(&drawing.title(), start, interval);
    let [user, kernel, interrupt] = [
        ("User", CategoryColor::Yellow),
        ("Kernel", CategoryColor::Blue),
        ("Interrupt", CategoryColor::Magenta),
    ]
    .map(|(name, colour)| out.add_category(name, colour));

    let (frames, shown) = FoldedStacks::by_row(profile, &drawing.options);
    let names = Vec::from_iter(frames.iter().map(|frame| out.intern_string(&frame.folded())));
    let mut rows = Vec::from_iter(profile.rows.iter().zip(shown));
    rows.sort_by_key(|(row, _)| row.slice);
    let (mut processes, mut threads) = (FxHashMap::default(), FxHashMap::default());
    let zero = Timestamp::from_nanos_since_reference(0);
    for in_slice in rows.chunk_by(|a, b| a.0.slice == b.0.slice) {
        for (index, (row, shown)) in in_slice.iter().enumerate() {
            let (Some(shown), task) = (shown, &profile.tasks[row.task]) else { continue };
            let process = *processes
                .entry((task.pid, &task.process))
                .or_insert_with(|| out.add_process(&printable(&task.process), task.pid, zero));
            let thread = *threads.entry((process, task.tid)).or_insert_with(|| {
                let thread = out.add_thread(process, task.tid, zero, task.pid == task.tid);
                out.set_thread_name(thread, &printable(&task.thread));
                thread
            });
            let infos = shown.iter().map(|id| FrameInfo {
                frame: fx::Frame::Label(names[id.index()]),
                category_pair: match frames[*id].kind {
                    FrameKind::Kernel => kernel,
                    FrameKind::Interrupt => interrupt,
                    _ => user,
                }
                .into(),
                flags: FrameFlags::empty(),
            });
            let stack = out.intern_stack_frames(thread, infos);
            // Only the time slice of a row is known, so the rows of a slice are spread evenly over
            // it.
            let time = row
                .slice
                .start
                .saturating_add(row.slice.length / in_slice.len() as u64 * index as u64);
            let weight = if drawing.options.value != Value::CPU {
                let value = drawing.options.value;
                let weight = profile.weight_as(value, row) as f64;
                match value.units() {
                    // The Firefox Profiler reads a weight as a number of sampling intervals.
                    units if units.pprof_unit == "nanoseconds" => {
                        (weight * units.display_divisor as f64 / interval.nanos().max(1) as f64)
                            .round()
                    }
                    // A weight has 32 bits.
                    units if units.pprof_unit == "bytes" => (weight / 1024.0).round(),
                    _ => weight,
                }
            } else if recording.weighs_samples() {
                row.samples as f64
            } else {
                (row.events() as f64 / mean_period).round()
            };
            let cpu = if recording.is_clock() {
                CpuDelta::from_nanos(row.events())
            } else {
                CpuDelta::ZERO
            };
            out.add_sample(
                thread,
                Timestamp::from_nanos_since_reference(time),
                stack,
                cpu,
                weight as i32,
            );
        }
    }
    out
}
