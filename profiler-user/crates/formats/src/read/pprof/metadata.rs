//! Reads the metadata of a pprof message, and chooses which of its sample values to use.

use std::borrow::Cow;

use anyhow::{Context, Result, bail};
use bpfprof_profile::text::printable;
use bpfprof_profile::{Rate, Recording, SampleType};
use rustc_hash::FxHashSet;

use crate::pprof::{METADATA_COMMENT, Metadata, VERSION, VERSION_COMMENT, proto};
use crate::read::budget::MemoryBudget;

/// The index of each quantity among a sample's values.
pub struct ValueColumns {
    /// The count of samples, which another tool's profile may lack.
    pub samples: Option<usize>,
    pub values: Vec<(SampleType, usize)>,
}

/// Reads bpfprof's metadata, or returns `None` if another tool wrote the message. There may be
/// several copies, since `pprof -proto` keeps the comments of each file that it merges.
pub fn read_bpfprof(
    head: &proto::Profile,
    strings: &[Cow<str>],
    budget: &mut MemoryBudget,
) -> Result<Option<(Metadata, ValueColumns)>> {
    let mut seen = FxHashSet::default();
    let distinct = head.comments.iter().filter(|index| seen.insert(**index));
    let comments = Vec::from_iter(distinct.filter_map(|index| strings.get(*index as usize)));
    let with = |prefix| {
        comments
            .iter()
            .filter_map(move |comment| comment.trim_start_matches('#').strip_prefix(prefix))
    };
    match with(VERSION_COMMENT).filter_map(|version| version.parse::<u32>().ok()).max() {
        Some(VERSION) if head.sample_types.len() >= 2 => {}
        Some(VERSION) | None => return Ok(None),
        Some(version) => bail!("it is in format {version}, which needs a newer bpfprof"),
    }
    let (damaged, mut all) = ("its description of the recording is damaged", None::<Metadata>);
    for json in with(METADATA_COMMENT) {
        budget.spend(4 * json.len())?;
        let one: Metadata = serde_json::from_str(json).ok().context(damaged)?;
        match &mut all {
            Some(all) => {
                all.recording.absorb(&one.recording);
                all.recording.warnings.extend(one.recording.warnings);
                all.modules.extend(one.modules);
            }
            None => all = Some(one),
        }
    }
    let mut metadata = all.context(damaged)?;
    // The perf event's column follows the count of samples, whatever its name.
    let samples = column_named(head, strings, "samples").unwrap_or(0);
    let column_of = |sample_type: SampleType| match sample_type {
        SampleType::Cpu => Some((sample_type, samples + 1)),
        _ => Some((sample_type, column_named(head, strings, sample_type.descriptor().pprof_type)?)),
    };
    let values = Vec::from_iter(metadata.recording.sample_types.iter().filter_map(column_of));
    metadata.recording.sample_types = values.iter().map(|(sample_type, _)| *sample_type).collect();
    Ok(Some((metadata, ValueColumns { samples: Some(samples), values })))
}

fn column_named(head: &proto::Profile, strings: &[Cow<str>], name: &str) -> Option<usize> {
    head.sample_types.iter().position(|sample_type| {
        strings.get(sample_type.name as usize).is_some_and(|text| text == name)
    })
}

/// Returns what is known of another tool's profile. Its weight is the sample type that is `wanted`, or else as in pprof
/// its default one.
pub fn foreign(
    head: &proto::Profile,
    strings: &[Cow<str>],
    wanted: Option<&str>,
) -> Result<(Metadata, ValueColumns)> {
    let text = |index: u64| strings.get(index as usize).map_or("", |text| text);
    let column = |name: &str| column_named(head, strings, name);
    if let Some(wanted) = wanted.filter(|wanted| column(wanted).is_none()) {
        let names = Vec::from_iter(
            head.sample_types.iter().take(16).map(|sample_type| printable(text(sample_type.name))),
        );
        bail!("it has no sample type {wanted}\n  give --value one of {}", names.join(", "));
    }
    let default = wanted.or(Some(text(head.default_sample_type))).filter(|name| !name.is_empty());
    let weight = default.and_then(column).unwrap_or(head.sample_types.len() - 1);
    let (name, samples) = (text(head.sample_types[weight].name), column("samples"));
    let is_clock = name == "cpu" && text(head.sample_types[weight].unit) == "nanoseconds";
    let heap = SampleType::HEAP.into_iter().filter_map(|sample_type| {
        Some((sample_type, column(sample_type.descriptor().pprof_type)?))
    });
    let values = Vec::from_iter([(SampleType::Cpu, weight)].into_iter().chain(heap));
    let recording = Recording {
        foreign: true,
        sample_types: values.iter().map(|(sample_type, _)| *sample_type).collect(),
        event: if is_clock { "cpu-clock" } else { name }.into(),
        rate: if is_clock { Rate::Period(head.period as u64) } else { Rate::Frequency(0) },
        mixed_rates: samples.is_none(),
        target: "a pprof profile".into(),
        start_unix_nanoseconds: head.time_nanos,
        duration_nanoseconds: head.duration_nanos.max(0) as u64,
        ..Recording::default()
    };
    Ok((Metadata { recording, modules: Vec::new() }, ValueColumns { samples, values }))
}
