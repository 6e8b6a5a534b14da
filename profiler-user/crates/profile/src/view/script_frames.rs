//! Chooses which frames to show of a stack that has a runtime's frames among its native ones.

use std::borrow::Cow;

use rustc_hash::FxHashSet;

use crate::{Id, Location, ModuleKind, Profile};

/// The choices of `--frames`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Frames {
    Mixed,
    All,
    Script,
}

/// Returns the indexes in `user`, which is innermost first, of an interpreter's own frames between two
/// script frames. Its file is that of the frame which the inner of the two stands on.
pub fn dispatch_frames(profile: &Profile, user: &[Id<Location>]) -> Vec<usize> {
    let module = |index: usize| profile.locations[user[index]].module;
    let is_script = |index: &usize| profile.is_interpreted(&profile.locations[user[*index]]);
    let (mut scripts, mut found) = ((0..user.len()).filter(is_script), Vec::new());
    let Some(mut inner) = scripts.next() else { return found };
    for outer in scripts {
        let own = module(inner + 1).filter(|id| profile.modules[*id].kind == ModuleKind::File);
        found.extend((inner + 1..outer).filter(|index| own.is_some() && module(*index) == own));
        inner = outer;
    }
    found
}

/// Returns the locations in `user` that an interpreter's frames stand on. Each is shown as its function
/// alone, because its line and its inlined frames are those of a bytecode that a script frame runs.
pub fn evaluators(profile: &Profile, user: &[Id<Location>]) -> FxHashSet<Id<Location>> {
    let is_script = |id: Id<Location>| profile.is_interpreted(&profile.locations[id]);
    // An interpreted Java method stands on its caller, which may be a compiled one.
    let is_native =
        |id: Id<Location>| !is_script(id) && !profile.is_managed(&profile.locations[id]);
    let bases = user.windows(2).filter(|pair| is_script(pair[0]) && is_native(pair[1]));
    bases.map(|pair| pair[1]).collect()
}

impl Frames {
    /// Returns the user frames that are shown, and whether the kernel's are. A stack without a script
    /// frame has nothing to charge its time to, so it keeps all its frames.
    pub fn select<'a>(
        self,
        profile: &Profile,
        user: &'a [Id<Location>],
    ) -> (Cow<'a, [Id<Location>]>, bool) {
        let is_managed = |id: &&Id<Location>| profile.is_managed(&profile.locations[**id]);
        match self {
            Self::Script if user.iter().any(|id| is_managed(&id)) => {
                (user.iter().filter(is_managed).copied().collect(), false)
            }
            Self::Mixed => {
                let left_out = dispatch_frames(profile, user);
                let is_shown = |(index, _): &(usize, _)| left_out.binary_search(index).is_err();
                let shown = user.iter().copied().enumerate().filter(is_shown).map(|(_, id)| id);
                (if left_out.is_empty() { user.into() } else { shown.collect() }, true)
            }
            Self::Script | Self::All => (user.into(), true),
        }
    }
}
