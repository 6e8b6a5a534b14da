//! Reads the metadata of a pprof message, and chooses which of its sample values to use.

use std::borrow::Cow;

use anyhow::{Context, Result, bail};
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
    // The first two columns are always the count of samples and the perf event.
    let column_of = |sample_type: SampleType| {
        if sample_type == SampleType::Cpu {
            return Some((sample_type, 1));
        }
        let is_it = |column: &usize| {
            let name = strings.get(head.sample_types[*column].name as usize);
            name.is_some_and(|name| name == sample_type.descriptor().pprof_type)
        };
        Some((sample_type, (2..head.sample_types.len()).find(is_it)?))
    };
    let values = Vec::from_iter(metadata.recording.sample_types.iter().filter_map(column_of));
    metadata.recording.sample_types = values.iter().map(|(sample_type, _)| *sample_type).collect();
    Ok(Some((metadata, ValueColumns { samples: Some(0), values })))
}

/// Returns what is known of another tool's profile. As in pprof, its default sample type is its
/// weight.
pub fn foreign(head: &proto::Profile, strings: &[Cow<str>]) -> (Metadata, ValueColumns) {
    let text = |index: u64| strings.get(index as usize).map_or("", |text| text);
    let column = |name: &str| {
        head.sample_types.iter().position(|sample_type| text(sample_type.name) == name)
    };
    let default = Some(text(head.default_sample_type)).filter(|name| !name.is_empty());
    let weight = default.and_then(column).unwrap_or(head.sample_types.len() - 1);
    let (name, samples) = (text(head.sample_types[weight].name), column("samples"));
    let is_clock = name == "cpu" && text(head.sample_types[weight].unit) == "nanoseconds";
    let recording = Recording {
        foreign: true,
        event: if is_clock { "cpu-clock" } else { name }.into(),
        rate: if is_clock { Rate::Period(head.period as u64) } else { Rate::Frequency(0) },
        mixed_rates: samples.is_none(),
        target: "a pprof profile".into(),
        start_unix_nanoseconds: head.time_nanos,
        duration_nanoseconds: head.duration_nanos.max(0) as u64,
        ..Recording::default()
    };
    (
        Metadata { recording, modules: Vec::new() },
        ValueColumns { samples, values: vec![(SampleType::Cpu, weight)] },
    )
}
