//! Makes a runtime's name for a function short enough for a graph, and the same in every tier.

use bpfprof_profile::Function;

use crate::RuntimeId;

#[derive(Debug, PartialEq)]
pub struct ShortName<'a> {
    pub name: String,
    /// The source file, or an empty string if the full name has none.
    pub file: &'a str,
}

/// Returns the function that a JIT symbol stands for. The name is shortened by the runtime whose tag
/// it carries, or else by the first of `runtimes` that understands it.
pub fn function(full_name: &str, runtimes: impl IntoIterator<Item = RuntimeId>) -> Function {
    let tagging = RuntimeId::all().filter(|runtime| runtime.tags_names());
    let short = tagging.chain(runtimes).find_map(|runtime| runtime.short_name(full_name));
    match short.filter(|short| !short.name.is_empty()) {
        Some(ShortName { name, file }) => {
            Function { name, full_name: full_name.into(), file: file.into(), start_line: 0 }
        }
        None => Function::named(full_name),
    }
}

pub(crate) fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// Shortens a method's signature to the last word before its parameters, without anything that is
/// in square brackets. Returns `None` for a name that is not a method's.
pub(crate) fn method_name(signature: &str) -> Option<ShortName<'_>> {
    let (mut word, mut bracket_depth) = (String::new(), 0u32);
    for character in signature.chars() {
        match (character, bracket_depth) {
            ('(', 0) if word.contains(['.', ':']) => {
                return Some(ShortName { name: word, file: "" });
            }
            ('[', _) => bracket_depth += 1,
            (']', _) => bracket_depth = bracket_depth.saturating_sub(1),
            (' ', 0) => word.clear(),
            (_, 0) => word.push(character),
            _ => {}
        }
    }
    None
}
