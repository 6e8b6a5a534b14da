//! Offline symbolization: adds names and lines to a stored profile, from debug files that are found
//! by build id.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bpfprof_profile::{Id, Interner, Location, Module, ModuleKind, Profile};

use super::{SymbolSource, SymbolizeJob, Symbolizer, debuginfod};
use crate::os::limits::Limit;

/// Does nothing unless the user has given a debug folder or a debuginfod server, so that by default
/// a profile reads the same on every machine.
pub fn symbolize(profile: &mut Profile, debug_dirs: &[PathBuf]) -> Result<(), Limit> {
    if debug_dirs.is_empty() && !debuginfod::is_configured() {
        return Ok(());
    }
    let has_build_id =
        |module: &Module| module.kind == ModuleKind::File && !module.build_id.is_empty();
    // A location that has a name but no line is included: it may gain its line and inlined frames.
    let lacks_lines = |location: &Location| location.lines.iter().all(|line| line.number == 0);
    let mut by_module = BTreeMap::<usize, Vec<Id<Location>>>::new();
    for (id, location) in profile.locations.with_ids().filter(|(_, location)| lacks_lines(location))
    {
        if let Some(module) = location.module.filter(|id| has_build_id(&profile.modules[*id])) {
            by_module.entry(module.index()).or_default().push(id);
        }
    }
    let symbolizer = Symbolizer::start(debug_dirs, true)?;
    for (&module, locations) in &by_module {
        symbolizer.submit(SymbolizeJob {
            key: module as u64,
            subject: SymbolSource::Stored(profile.modules[Id::at(module)].clone()),
            file_offsets: locations.iter().map(|id| profile.locations[*id].offset).collect(),
        });
    }

    let mut functions = Interner::default();
    let stored = std::mem::take(&mut profile.functions).into_iter();
    let renumbered = Vec::from_iter(stored.map(|function| functions.intern(function)));
    for line in profile.locations.iter_mut().flat_map(|location| &mut location.lines) {
        line.function = renumbered[line.function.index()];
    }
    for (job, result) in symbolizer.finish().0 {
        // After a failure the module keeps the names, and the reason for missing ones, that it
        // was stored with.
        let Ok(symbolized) = result else { continue };
        let locations = by_module[&(job.key as usize)].iter().zip(symbolized.frames);
        for (id, frames) in locations.filter(|(_, frames)| !frames.is_empty()) {
            profile.locations[*id].lines =
                frames.into_iter().map(|frame| frame.into_line(&mut functions)).collect();
        }
    }
    profile.functions = functions.into_list();
    Ok(())
}
