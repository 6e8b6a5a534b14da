//! Counts the samples of each language runtime, and those among them that have its frames.

use std::collections::BTreeMap;

use bpfprof_profile::text::printable;
use bpfprof_profile::{Profile, RuntimeSamples, Stack, Warning};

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
    // Not every sample shows a runtime that is in a file of another name, or the version of one that is starting,
    // so one that does speaks for its process.
    let processes = || profile.tasks.iter().map(|task| (task.pid, &task.executable));
    let mut labelled = Vec::from_iter(processes().zip(runtime_of_task));
    labelled.sort_by_key(|(_, label)| label.as_ref().map(|label| label.version.is_some()));
    let runtime_of_process = BTreeMap::from_iter(labelled);
    let runtime_of_task = Vec::from_iter(processes().zip(runtime_of_task).map(|(process, own)| {
        let with_version = own.as_ref().filter(|label| label.version.is_some());
        with_version.or_else(|| runtime_of_process.get(&process)?.as_ref())
    }));
    let mut counts = BTreeMap::<&RuntimeLabel, [u64; 2]>::new();
    for row in profile.rows.iter().filter(|row| row.samples > 0) {
        let Some(runtime) = runtime_of_task[row.task.index()] else { continue };
        counts.entry(runtime).or_default()[usize::from(has_script[row.stack.index()])] +=
            row.samples;
    }
    for (RuntimeLabel { runtime, version, is_unsupported }, [without, with]) in counts {
        if let (true, Some(version)) = (is_unsupported, version) {
            let message = format!(
                "{} {} shows native frames only, because bpfprof does not know the layout of this version or build; docs/runtimes.md lists those that it knows",
                runtime.name(),
                printable(version)
            );
            profile.recording.warnings.push(Warning::new("runtime-unsupported", message));
        }
        profile.recording.add_runtime_samples(RuntimeSamples {
            name: runtime.name().into(),
            version: version.as_deref().map(String::from),
            samples: without + with,
            with_script_frames: with,
        });
    }
}
