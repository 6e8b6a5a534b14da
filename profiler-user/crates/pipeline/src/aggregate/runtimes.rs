//! Counts the samples of each language runtime, and those among them that have its frames.

use std::collections::BTreeMap;

use bpfprof_profile::{Profile, RuntimeSamples, Stack};

use crate::RuntimeLabel;

/// Fills in `Recording::runtimes` of a profile that has its stacks and their symbols.
pub fn count_samples(profile: &mut Profile, runtime_of_task: &[Option<RuntimeLabel>]) {
    if runtime_of_task.iter().all(Option::is_none) {
        return;
    }
    let is_script =
        Vec::from_iter(profile.locations.iter().map(|location| profile.is_managed(location)));
    let has_script = |stack: &Stack| stack.frames.iter().any(|id| is_script[id.index()]);
    let has_script = Vec::from_iter(profile.stacks.iter().map(has_script));
    let mut counts = BTreeMap::<&RuntimeLabel, [u64; 2]>::new();
    for row in profile.rows.iter().filter(|row| row.samples > 0) {
        let Some(runtime) = &runtime_of_task[row.task.index()] else { continue };
        counts.entry(runtime).or_default()[usize::from(has_script[row.stack.index()])] +=
            row.samples;
    }
    for ((runtime, version), [without, with]) in counts {
        profile.recording.add_runtime_samples(RuntimeSamples {
            name: runtime.name().into(),
            version: version.as_deref().map(String::from),
            samples: without + with,
            with_script_frames: with,
        });
    }
}
