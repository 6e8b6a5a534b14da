//! Writes a request of OpenTelemetry's protocol, OTLP: a resource for each process, and in it a profile for
//! each sample type.

mod dictionary;
mod parts;
mod resource;
mod stacks;
#[cfg(test)]
mod tests;

use std::io::Write;

use anyhow::Result;
use bpfprof_profile::text::printable;
use bpfprof_profile::view::Frames;
use bpfprof_profile::{Labels, Profile, Recording, Row, SampleType, Service, Task};
use indexmap::IndexMap;
use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest as Request;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::profiles::v1development as proto;
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Drawing, FormatWriter, IGNORED_BY_DATA};
use crate::pprof::BLOCKED;
use dictionary::{Dictionary, number, text};
pub use parts::{divide, halve};
pub use resource::SERVICE_NAME;
use stacks::Stacks;

pub const WRITER: FormatWriter = FormatWriter {
    is_binary: true,
    keeps_debug_info: true,
    ignores: IGNORED_BY_DATA,
    ..FormatWriter::new("otlp", ".otlp", write)
};

const THREAD_ID: &str = "thread.id";
const THREAD_NAME: &str = "thread.name";
const THREAD_STATE: &str = "thread.state";

/// The sum of the values of each sample, which has none itself.
type Samples = IndexMap<proto::Sample, u64, FxBuildHasher>;

fn write(drawing: &Drawing, out: &mut dyn Write) -> Result<()> {
    Ok(out.write_all(&build(&drawing.profile, drawing.options.frames, &[]).encode_to_vec())?)
}

/// Returns `None` if there are no samples. Every resource gets the `attributes`.
pub fn request(profile: &Profile, attributes: &[(String, String)]) -> Option<Vec<u8>> {
    let request = build(profile, Frames::Mixed, attributes);
    (!request.resource_profiles.is_empty()).then(|| request.encode_to_vec())
}

fn build(profile: &Profile, frames: Frames, attributes: &[(String, String)]) -> Request {
    let (recording, mut dictionary) = (&profile.recording, Dictionary::default());
    let (mut stacks, mut of_tasks) = (Stacks::new(profile, frames), FxHashMap::default());
    let mut resources = IndexMap::<Vec<u8>, (Resource, IndexMap<SampleType, Samples>)>::new();
    for sample_type in recording.sample_types.iter() {
        for row in profile.rows.iter().filter(|row| value(recording, sample_type, row) > 0) {
            let service = Service::of(profile, row);
            let key = (row.task, std::mem::discriminant(&service));
            let (index, sample) = of_tasks.entry(key).or_insert_with(|| {
                let resource = resource::of(recording, service, attributes);
                let entry = resources.entry(resource.encode_to_vec());
                let index = entry.index();
                entry.or_insert((resource, IndexMap::new()));
                let task =
                    Some(&profile.tasks[row.task]).filter(|_| service != Service::Interrupts);
                (index, task.map(|task| sample_of(task, &mut dictionary)).unwrap_or_default())
            });
            let mut sample = proto::Sample {
                stack_index: stacks.index(row.stack, &mut dictionary),
                ..sample.clone()
            };
            if let Some(state) = profile.stacks[row.stack].blocked {
                let [general, special] = BLOCKED[state as usize];
                let name = if special.is_empty() { general } else { special };
                sample.attribute_indices.push(dictionary.attribute(THREAD_STATE, text(name)));
            }
            let samples = resources[*index].1.entry(sample_type).or_default();
            *samples.entry(sample).or_default() += value(recording, sample_type, row);
        }
    }
    let scope = InstrumentationScope {
        name: "bpfprof".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    };
    let with_profiles = |(resource, types): (Resource, IndexMap<SampleType, Samples>)| {
        let each = types.into_iter().map(|(sample_type, samples)| {
            profile_of(profile, sample_type, samples, &mut dictionary)
        });
        let scope = proto::ScopeProfiles {
            scope: Some(scope.clone()),
            profiles: each.collect(),
            ..Default::default()
        };
        proto::ResourceProfiles {
            resource: Some(resource),
            scope_profiles: vec![scope],
            ..Default::default()
        }
    };
    let resource_profiles = resources.into_values().map(with_profiles).collect();
    Request { resource_profiles, dictionary: Some(dictionary.finish()) }
}

/// Receivers know CPU time as a count of samples with a period.
fn counts_samples(recording: &Recording, sample_type: SampleType) -> bool {
    sample_type == SampleType::Cpu && recording.weighs_samples()
}

fn value(recording: &Recording, sample_type: SampleType, row: &Row) -> u64 {
    if counts_samples(recording, sample_type) { row.samples } else { row.values[sample_type] }
}

/// Returns a sample with a thread's attributes. A trace context is its link instead.
fn sample_of(task: &Task, dictionary: &mut Dictionary) -> proto::Sample {
    let id = |key, bytes| hex::decode(task.labels.get(key)?).ok().filter(|id| id.len() == bytes);
    let link = id(Labels::TRACE_ID, 16)
        .zip(id(Labels::SPAN_ID, 8))
        .map(|(trace_id, span_id)| proto::Link { trace_id, span_id });
    let mut attribute_indices = Vec::new();
    if task.tid != 0 {
        attribute_indices.push(dictionary.attribute(THREAD_ID, number(task.tid)));
    }
    let is_in_link =
        |key: &str| link.is_some() && [Labels::TRACE_ID, Labels::SPAN_ID].contains(&key);
    let own = task.labels.iter().filter(|(key, _)| {
        !is_in_link(key) && ![THREAD_ID, THREAD_NAME, THREAD_STATE].contains(key)
    });
    for (key, value) in
        own.chain([(THREAD_NAME, task.thread.as_str())]).filter(|(_, value)| !value.is_empty())
    {
        attribute_indices.push(dictionary.attribute(&printable(key), text(&printable(value))));
    }
    let link_index = dictionary.links.index(link.unwrap_or_default());
    proto::Sample { attribute_indices, link_index, ..Default::default() }
}

fn profile_of(
    profile: &Profile,
    sample_type: SampleType,
    samples: Samples,
    dictionary: &mut Dictionary,
) -> proto::Profile {
    let recording = &profile.recording;
    let own_type = recording.pprof_value_type(sample_type);
    let (value_type, period) = match counts_samples(recording, sample_type) {
        true => (("samples", "count"), recording.period()),
        false => (own_type, 1),
    };
    // After `--from`, the rows begin later than the recording did.
    let delay = profile.end().saturating_sub(recording.duration_nanoseconds);
    let with_value = |(sample, sum): (_, u64)| proto::Sample { values: vec![sum as i64], ..sample };
    proto::Profile {
        sample_type: Some(dictionary.value_type(value_type)),
        samples: samples.into_iter().map(with_value).collect(),
        time_unix_nano: (recording.start_unix_nanoseconds.max(0) as u64).saturating_add(delay),
        duration_nano: recording.duration_nanoseconds,
        period_type: Some(dictionary.value_type(own_type)),
        period: period as i64,
        ..Default::default()
    }
}
