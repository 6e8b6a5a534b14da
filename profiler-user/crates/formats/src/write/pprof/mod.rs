//! Writes the stored profile.

mod labels;

use std::io::Write;

use anyhow::Result;
use bpfprof_profile::{Id, Profile, Recording, SampleType, Stack, StackEnd};
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use prost::encoding::{bytes, int64, message, uint64};
use rustc_hash::FxHashMap;

use super::{Drawing, FormatWriter, IGNORED_BY_DATA};
use crate::pprof::Strings;
use crate::pprof::{
    GAP_NAME, METADATA_COMMENT, Metadata, ModuleMetadata, VERSION, VERSION_COMMENT, proto,
};

/// Samples are encoded this many bytes at a time, so that they are never all in memory.
const BATCH_BYTES: usize = 64 << 10;
/// The protobuf field numbers of a profile's samples, and of a sample's fields.
const SAMPLES_FIELD: u32 = 2;
const LOCATIONS_FIELD: u32 = 1;
const VALUES_FIELD: u32 = 2;
const LABELS_FIELD: u32 = 3;
const WAKER_FIELD: u32 = 1000;
const MARKED_ENDS: [StackEnd; 2] = [StackEnd::Truncated, StackEnd::Broken];

pub const WRITER: FormatWriter = FormatWriter {
    is_binary: true,
    keeps_debug_info: true,
    ignores: IGNORED_BY_DATA,
    ..FormatWriter::new("pprof", ".pb.gz", write)
};

fn write(drawing: &Drawing, out: &mut dyn Write) -> Result<()> {
    Ok(out.write_all(&encode(drawing.stored.unwrap_or(&drawing.profile))?)?)
}

/// Returns `profile` as a gzipped pprof message.
pub fn encode(profile: &Profile) -> Result<Vec<u8>> {
    let recording = &profile.recording;
    let mut strings = Strings::new();
    let mut gzip = GzEncoder::new(Vec::new(), Compression::new(2));

    // A protobuf message is the concatenation of its fields, so labels that many samples share are
    // encoded only once.
    let tasks =
        Vec::from_iter(profile.tasks.iter().map(|task| encoded(&strings.task_labels(task))));
    let (mut of_stacks, mut of_slices, mut of_wakers) =
        (FxHashMap::default(), FxHashMap::default(), FxHashMap::default());
    let (mut batch, mut sample) = (Vec::new(), Vec::new());
    let (mut locations, mut values, columns) = (Vec::new(), Vec::new(), columns(recording));
    for row in &profile.rows {
        let stack = &profile.stacks[row.stack];
        locations.clear();
        locations.extend(location_ids(profile, stack));
        values.clear();
        values.extend(columns.iter().map(|column| {
            column.map_or(row.samples, |sample_type| row.values[sample_type]) as i64
        }));
        sample.clear();
        uint64::encode_packed(LOCATIONS_FIELD, &locations, &mut sample);
        int64::encode_packed(VALUES_FIELD, &values, &mut sample);
        sample.extend_from_slice(&tasks[row.task.index()]);
        let frameless = of_stacks.entry(Stack { frames: Vec::new(), ..*stack });
        sample.extend_from_slice(
            frameless.or_insert_with(|| encoded(&strings.stack_labels(stack, profile))),
        );
        let slice = of_slices.entry((row.cpu, row.slice));
        sample.extend_from_slice(slice.or_insert_with(|| encoded(&strings.row_labels(row))));
        if let Some(waits) = profile.waits_of(row) {
            sample.extend(encoded(&strings.wait_labels(waits)));
            if let Some(waker) = waits.waker {
                sample.extend_from_slice(
                    of_wakers.entry(waker).or_insert_with(|| strings.waker_fields(waker, profile)),
                );
            }
        }
        bytes::encode(SAMPLES_FIELD, &sample, &mut batch);
        if batch.len() > BATCH_BYTES {
            gzip.write_all(&batch)?;
            batch.clear();
        }
    }
    gzip.write_all(&batch)?;
    gzip.write_all(&all_but_samples(profile, recording, strings)?.encode_to_vec())?;
    Ok(gzip.finish()?)
}

/// Returns the type of each of a sample's values, where `None` is the count of samples. Those of the heap come first,
/// because Pyroscope takes a file for a profile of the first type that it knows.
fn columns(recording: &Recording) -> Vec<Option<SampleType>> {
    let (heap, rest): (Vec<_>, Vec<_>) = recording
        .sample_types
        .iter()
        .partition(|sample_type| SampleType::HEAP.contains(sample_type));
    heap.into_iter().map(Some).chain([None]).chain(rest.into_iter().map(Some)).collect()
}

/// Other pprof viewers ignore our labels, so missing frames are also marked by a frame of their own.
fn location_ids(profile: &Profile, stack: &Stack) -> impl Iterator<Item = u64> {
    let marker = MARKED_ENDS.iter().position(|end| *end == stack.end);
    stack
        .frames
        .iter()
        .copied()
        .map(number)
        .chain(marker.map(|index| (profile.locations.len() + 1 + index) as u64))
}

fn encoded(labels: &[proto::Label]) -> Vec<u8> {
    let mut bytes = Vec::new();
    message::encode_repeated(LABELS_FIELD, labels, &mut bytes);
    bytes
}

/// Converts an index to a pprof id, which counts from one.
fn number<T>(id: Id<T>) -> u64 {
    id.index() as u64 + 1
}

fn all_but_samples(
    profile: &Profile,
    recording: &Recording,
    mut strings: Strings,
) -> Result<proto::Profile> {
    let mut out = proto::Profile::default();
    out.mappings.extend(profile.modules.with_ids().map(|(id, module)| proto::Mapping {
        id: number(id),
        file_name: strings.index(&module.path),
        build_id: strings.index(&module.build_id),
        // Without this flag, pprof would symbolize from whatever file has that path now.
        has_functions: true,
        ..Default::default()
    }));
    for (id, location) in profile.locations.with_ids() {
        if let Some(module) = location.module {
            let limit = &mut out.mappings[module.index()].memory_limit;
            *limit = location.offset.saturating_add(1).max(*limit);
        }
        let lines = location.lines.iter();
        out.locations.push(proto::Location {
            id: number(id),
            mapping: location.module.map_or(0, number),
            address: location.offset,
            function_start: location.function_start,
            lines: lines
                .map(|line| proto::Line {
                    function: number(line.function),
                    number: line.number.into(),
                })
                .collect(),
        });
    }
    // pprof takes the first mapping for the main binary. The ids keep the order of the modules.
    if let Some(main) = profile.main_binary() {
        out.mappings[..=main.index()].rotate_right(1);
    }
    out.functions.extend(profile.functions.with_ids().map(|(id, function)| proto::Function {
        id: number(id),
        name: strings.index(&function.name),
        system_name: strings.index(&function.full_name),
        file: strings.index(&function.file),
        start_line: function.start_line.into(),
    }));
    for marker in MARKED_ENDS.iter().filter_map(|end| end.marker()) {
        let (function, name) = (out.functions.len() as u64 + 1, strings.index(marker));
        out.functions.push(proto::Function {
            id: function,
            name,
            system_name: strings.index(GAP_NAME),
            ..Default::default()
        });
        let (id, lines) =
            (out.locations.len() as u64 + 1, vec![proto::Line { function, number: 0 }]);
        out.locations.push(proto::Location { id, lines, ..Default::default() });
    }

    let mut value_type = |column: Option<SampleType>| {
        let (name, unit) = column
            .map_or(("samples", "count"), |sample_type| recording.pprof_value_type(sample_type));
        strings.value_type(name, unit)
    };
    out.sample_types = columns(recording).into_iter().map(&mut value_type).collect();
    let probes = recording.allocation_probes.as_ref();
    let default = value_type(Some(probes.map_or(SampleType::Cpu, |_| SampleType::AllocatedBytes)));
    out.default_sample_type = default.name;
    out.period_type = Some(probes.map_or(default, |_| strings.value_type("space", "bytes")));
    out.period = probes.map_or(recording.period(), |probes| probes.interval_bytes) as i64;
    out.time_nanos = recording.start_unix_nanoseconds;
    out.duration_nanos = recording.duration_nanoseconds as i64;
    let modules = profile.modules.iter().map(ModuleMetadata::of).collect();
    let metadata = serde_json::to_string(&Metadata { recording: recording.clone(), modules })?;
    // pprof prints each comment above its reports, unless it starts with `#`.
    let comments =
        [format!("{VERSION_COMMENT}{VERSION}"), format!("#{METADATA_COMMENT}{metadata}")];
    out.comments = comments.iter().map(|comment| strings.index(comment)).collect();
    out.strings = strings.into_table();
    Ok(out)
}
