//! Writes the body of a request to Pyroscope's `push.v1.PusherService`: one small pprof profile for
//! each service and sample type. The frames are those that a flame graph shows, since the server does not interpret
//! our sample labels.

mod parts;

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use bpfprof_profile::text::printable;
use bpfprof_profile::view::{self, FoldedStacks, Frame, FrameList, Group};
use bpfprof_profile::{Labels, List, Profile, Recording, SampleType, Service, Value};
use indexmap::{IndexMap, IndexSet};
use prost::Message;
use rustc_hash::FxBuildHasher;

use crate::pprof::Strings;
use crate::pprof::proto;
pub use parts::{divide, halve};

/// The server refuses a whole request if one label's value is longer than this.
pub const MAX_LABEL_BYTES: usize = 2048;

#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<RawProfileSeries>,
}

#[derive(Message)]
struct RawProfileSeries {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<LabelPair>,
    #[prost(message, repeated, tag = "2")]
    profiles: Vec<RawSample>,
}

#[derive(Clone, Hash, Message)]
struct LabelPair {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct RawSample {
    #[prost(bytes = "vec", tag = "1")]
    pprof: Vec<u8>,
    #[prost(string, tag = "2")]
    id: String,
}

type SeriesLabels = BTreeMap<String, String>;
type StackWeights = IndexMap<(FrameList, Labels), u64, FxBuildHasher>;

impl RawProfileSeries {
    /// The id follows from the content, so a series that is sent again has the same one.
    fn new(labels: Vec<LabelPair>, profile: &proto::Profile) -> Self {
        let pprof = profile.encode_to_vec();
        let id = format!(
            "{:016x}{:016x}",
            FxBuildHasher.hash_one((&labels, &pprof)),
            profile.time_nanos
        );
        let id = [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-");
        Self { labels, profiles: vec![RawSample { pprof, id }] }
    }
}

/// Returns `None` if there are no samples. A label in `user_labels` replaces the automatic one of the same name.
pub fn request(profile: &Profile, user_labels: &[(String, String)]) -> Option<Vec<u8>> {
    let of_type = |sample_type| series_of(profile, sample_type, user_labels);
    let series = Vec::from_iter(profile.recording.sample_types.iter().flat_map(of_type));
    (!series.is_empty()).then(|| PushRequest { series }.encode_to_vec())
}

fn series_of(
    profile: &Profile,
    sample_type: SampleType,
    user_labels: &[(String, String)],
) -> Vec<RawProfileSeries> {
    let (group_by, value) = (vec![Group::Process], Value::Of(sample_type));
    let (frames, shown) =
        FoldedStacks::by_row(profile, &view::ViewOptions { group_by, value, ..Default::default() });
    let mut by_task = IndexMap::<_, Vec<_>, FxBuildHasher>::default();
    for (row, shown) in
        profile.rows.iter().zip(shown).filter(|(row, _)| row.values[sample_type] > 0)
    {
        let task = Some(row.task).filter(|_| profile.stacks[row.stack].interrupt.is_none());
        by_task.entry(task).or_default().extend(shown.map(|shown| (row, shown)));
    }
    let mut services = BTreeMap::<SeriesLabels, StackWeights>::new();
    for rows in by_task.into_values().filter(|rows| !rows.is_empty()) {
        let service = Service::of(profile, rows[0].0);
        let labels = labels(&profile.recording, service, sample_type, user_labels);
        let own = sample_labels(service, &labels);
        let stacks = services.entry(labels).or_default();
        for (row, shown) in rows {
            *stacks.entry((shown, own.clone())).or_default() += row.values[sample_type];
        }
    }
    let series = |(labels, stacks): (SeriesLabels, _)| {
        let labels = labels.into_iter().map(|(name, value)| LabelPair { name, value }).collect();
        RawProfileSeries::new(labels, &pprof(&profile.recording, sample_type, &frames, stacks))
    };
    services.into_iter().map(series).collect()
}

/// Returns a process's own labels, under names that the server takes. It makes a series for each of their values but
/// those of `span_id`, so `trace_id` is left out.
fn sample_labels(service: Service, series: &SeriesLabels) -> Labels {
    let own = service.task().into_iter().flat_map(|task| task.labels.iter());
    let spelled = own.map(|(key, value)| (identifier(key), printable(value)));
    let is_name = |key: &str| key.starts_with(|first: char| first.is_ascii_alphabetic());
    spelled
        .filter(|(key, _)| is_name(key) && key != Labels::TRACE_ID && !series.contains_key(key))
        .collect()
}

fn identifier(text: &str) -> String {
    text.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")
}

fn labels(
    recording: &Recording,
    service: Service,
    sample_type: SampleType,
    user_labels: &[(String, String)],
) -> SeriesLabels {
    let container = service.task().and_then(|task| task.container.as_ref());
    let name = container.map_or("", |container| container.name_or_id());
    let pod = container.and_then(|container| container.pod.clone()).unwrap_or_default();
    let service = match service.name() {
        (Some(namespace), name) => format!("{namespace}/{name}"),
        (None, name) => name,
    };
    let kind = match sample_type {
        SampleType::Cpu if recording.is_clock() => "process_cpu",
        SampleType::Cpu => "perf",
        other => other.descriptor().pprof_type,
    };
    let ours = [
        ("__name__", kind),
        ("service_name", &service),
        ("host", &recording.host),
        ("container", name),
        ("pod", &pod.name),
        ("namespace", &pod.namespace),
    ];
    let all = ours.into_iter().chain(user_labels.iter().map(|(name, value)| (&**name, &**value)));
    let mut labels = SeriesLabels::from_iter(all.map(|(name, value)| {
        (identifier(name), printable(&value[..value.floor_char_boundary(MAX_LABEL_BYTES)]))
    }));
    labels.retain(|_, value| !value.is_empty());
    labels
}

fn pprof(
    recording: &Recording,
    sample_type: SampleType,
    frames: &List<Frame>,
    stacks: StackWeights,
) -> proto::Profile {
    let (mut strings, mut names) = (Strings::new(), IndexSet::<u64, FxBuildHasher>::default());
    let (name, unit) = recording.pprof_value_type(sample_type);
    let kind = strings.value_type(&identifier(name), unit);
    let sample = |((shown, own), events): ((FrameList, Labels), u64)| {
        let labels = strings.texts(&Vec::from_iter(own.iter()));
        let number =
            |id: &_| names.insert_full(strings.index(&frames[*id].function())).0 as u64 + 1;
        proto::Sample {
            waker: None,
            locations: shown.iter().rev().map(number).collect(),
            values: vec![events as i64],
            labels,
        }
    };
    let samples = stacks.into_iter().map(sample).collect();
    let location = |id| proto::Location {
        id,
        mapping: 1,
        lines: vec![proto::Line { function: id, number: 0 }],
        ..Default::default()
    };
    proto::Profile {
        sample_types: vec![kind.clone()],
        samples,
        // The server takes a profile for unsymbolized unless its mappings say otherwise.
        mappings: vec![proto::Mapping { id: 1, has_functions: true, ..Default::default() }],
        locations: (1..=names.len() as u64).map(location).collect(),
        functions: (1..)
            .zip(names)
            .map(|(id, name)| proto::Function { id, name, ..Default::default() })
            .collect(),
        strings: strings.into_table(),
        time_nanos: recording.start_unix_nanoseconds,
        duration_nanos: recording.duration_nanoseconds as i64,
        period_type: Some(kind),
        period: if sample_type == SampleType::Cpu { recording.period() as i64 } else { 1 },
        ..Default::default()
    }
}

#[test]
fn each_service_is_one_series_and_interrupts_are_nobodys() {
    let plain =
        request(&bpfprof_profile::example::mixed(), &[("host".into(), "own".into())]).unwrap();
    let said = |series: RawProfileSeries| {
        let samples = proto::Profile::decode(&*series.profiles[0].pprof).unwrap().samples;
        let labels =
            Vec::from_iter(series.labels.into_iter().skip(1).map(|label| label.value)).join(" ");
        (labels, samples.iter().map(|sample| sample.values[0] / 10_000_000).sum::<i64>())
    };
    let expected =
        [("shop own shop", 50), ("own db", 26), ("own interrupts", 20), ("own kernel", 4)];
    let series = PushRequest::decode(&*plain).unwrap().series.into_iter().map(said);
    assert_eq!(
        Vec::from_iter(series),
        expected.map(|(labels, samples)| (labels.to_owned(), samples))
    );
}
