//! The option that keeps only the samples with certain labels.

use std::collections::BTreeSet;

use bpfprof_profile::view::Interrupts;
use bpfprof_profile::{Profile, Row};

use crate::ui::note_once;

const CPU: &str = "cpu";
const MAX_LISTED_VALUES: usize = 8;
const MAX_LISTED_KEYS: usize = 20;

#[derive(Clone, Default, clap::Args)]
pub struct LabelOptions {
    /// Keep only the samples with this label, such as a Go pprof label or trace_id (repeatable; any one value of a key will do)
    #[arg(long = "where", value_name = "KEY=VALUE", value_parser = condition)]
    conditions: Vec<(String, String)>,
}

fn condition(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

impl LabelOptions {
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.conditions.iter().map(|(key, _)| key.as_str())
    }

    /// Says which values no sample has, of a key that some do have.
    pub fn note_missing_values(&self, profile: &Profile) {
        for (key, value) in self.conditions.iter().filter(|(_, value)| !value.is_empty()) {
            let known =
                BTreeSet::from_iter(profile.tasks.iter().filter_map(|task| task.label(key)));
            if !known.is_empty() && !known.contains(value.as_str()) {
                let some = Vec::from_iter(known.into_iter().take(MAX_LISTED_VALUES)).join(", ");
                note_once(&format!("no sample has {key}={value}; among its values are {some}"));
            }
        }
    }

    /// An empty value matches a sample without the label. An interrupt has none of the task that it landed on, unless it is shown on top of that.
    pub fn allows(&self, profile: &Profile, row: &Row, interrupts: Interrupts) -> bool {
        let is_tasks =
            profile.stacks[row.stack].interrupt.is_none() || interrupts == Interrupts::Inline;
        self.keys().all(|key| {
            let own = profile.tasks[row.task].label(key).filter(|_| is_tasks);
            let cpu = || Some(row.cpu.filter(|_| key == CPU)?.to_string().into());
            let value = own.or_else(cpu).unwrap_or_default();
            self.conditions.iter().any(|wanted| wanted.0 == key && wanted.1 == value)
        })
    }
}

/// Says which of these keys no sample has. That is no error, since an idle program may have had none.
pub fn note_missing_keys<'a>(profile: &Profile, keys: impl Iterator<Item = &'a str>) {
    let is_missing =
        |key: &&str| *key != CPU && profile.tasks.iter().all(|task| task.label(key).is_none());
    for key in BTreeSet::from_iter(keys).into_iter().filter(is_missing) {
        let own = profile.tasks.iter().flat_map(|task| task.labels.iter());
        let known = BTreeSet::from_iter(own.map(|(key, _)| key));
        let hint = match Vec::from_iter(known.into_iter().take(MAX_LISTED_KEYS)).join(", ") {
            known if known.is_empty() => "labels come from Go's runtime/pprof and from an exported otel_thread_ctx_v1, and need --unwind auto".into(),
            known => format!("the processes' own labels are {known}"),
        };
        note_once(&format!("no sample has the label {key}; {hint}"));
    }
}
