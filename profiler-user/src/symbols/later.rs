//! Names the unnamed frames of a stored profile, from debug files found by build id.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bpfprof_profile::{Id, Interner, Location, Module, ModuleKind, Profile};

use super::{Job, Namer, Subject, debuginfod};
use crate::os::limits::Limit;

/// Does nothing unless there is a place to look that the user chose, so that a profile reads the
/// same on every machine.
pub fn add_names(profile: &mut Profile, debug_dirs: &[PathBuf]) -> Result<(), Limit> {
    if debug_dirs.is_empty() && !debuginfod::is_configured() {
        return Ok(());
    }
    let can_be_found = |it: &Module| it.kind == ModuleKind::File && !it.build_id.is_empty();
    // A name without a line may gain its line and its inlined frames.
    let mut lacking = BTreeMap::<usize, Vec<Id<Location>>>::new();
    for (id, location) in
        profile.locations.with_ids().filter(|(_, it)| it.lines.iter().all(|line| line.number == 0))
    {
        if let Some(module) = location.module.filter(|id| can_be_found(&profile.modules[*id])) {
            lacking.entry(module.index()).or_default().push(id);
        }
    }
    let namer = Namer::start(debug_dirs, true)?;
    for (&key, locations) in &lacking {
        let file_offsets = locations.iter().map(|id| profile.locations[*id].offset).collect();
        namer.submit(Job {
            key: key as u64,
            subject: Subject::Stored(profile.modules[Id::at(key)].clone()),
            file_offsets,
        });
    }

    let mut functions = Interner::default();
    let renumbered: Vec<_> =
        std::mem::take(&mut profile.functions).into_iter().map(|it| functions.intern(it)).collect();
    for line in profile.locations.iter_mut().flat_map(|location| &mut location.lines) {
        line.function = renumbered[line.function.index()];
    }
    for (job, reply) in namer.finish().0 {
        let named = lacking[&(job.key as usize)].iter().zip(reply.unwrap_or_default().frames);
        for (id, frames) in named.filter(|(_, frames)| !frames.is_empty()) {
            profile.locations[*id].lines =
                frames.into_iter().map(|frame| frame.into_line(&mut functions)).collect();
        }
    }
    profile.functions = functions.into_list();
    Ok(())
}
