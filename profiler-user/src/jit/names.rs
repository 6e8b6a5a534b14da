//! Makes a runtime's name for a function short enough for a graph, and the same in every tier.

use bpfprof_profile::Function;

use crate::process::Runtime;

pub fn function(full_name: &str, runtime: Option<Runtime>) -> Function {
    let by_runtime = || match runtime? {
        Runtime::Jvm | Runtime::DotNet => method(full_name),
        Runtime::Erlang => {
            Some(full_name.trim_start_matches('$').trim_end_matches("-CodeInfoPrologue").into())
        }
        Runtime::Node | Runtime::Php | Runtime::Python => None,
    };
    let (name, file) = (python(full_name).or_else(|| javascript(full_name)))
        .or_else(|| Some((by_runtime()?, "")))
        .filter(|(name, _)| !name.is_empty())
        .unwrap_or((full_name.into(), ""));
    Function { name, full_name: full_name.into(), file: file.into() }
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// `py::Class.method:/path/file.py`
fn python(text: &str) -> Option<(String, &str)> {
    let (name, file) = text.strip_prefix("py::")?.split_once(':')?;
    Some((
        if name == "<module>" { format!("{name} {}", base_name(file)) } else { name.into() },
        file,
    ))
}

/// `JS:*name /path/file.js:LINE:COLUMN`, where the marks before the name say its tier.
fn javascript(text: &str) -> Option<(String, &str)> {
    let (kind, rest) = text.split_once(':')?;
    ["JS", "LazyCompile", "Function", "Script", "Eval", "InterpretedFunction"]
        .contains(&kind)
        .then_some(())?;
    let rest = rest.trim_start_matches(['~', '^', '+', '*', '\'']);
    // A name has spaces only as in `get size`, and a path may have any.
    let gap = rest.find(" /").or(rest.find(" file:")).or(rest.rfind(' ')).unwrap_or(rest.len());
    let (name, place) = (&rest[..gap], rest[gap..].trim_start());
    let line = place.rsplit_once(':').map_or(place, |(line, _)| line);
    let file = line.rsplit_once(':').map_or(line, |(file, _)| file);
    Some((
        if name.is_empty() { format!("(anonymous) {}", base_name(line)) } else { name.into() },
        file,
    ))
}

/// The last word before the parameters, without what is in brackets: `long Busy.hot(long)` and
/// `instance int64 [App] Busy::Hot(int64)[Tier1]`.
fn method(text: &str) -> Option<String> {
    let (mut word, mut depth) = (String::new(), 0u32);
    for character in text.chars() {
        match (character, depth) {
            ('(', 0) if word.contains(['.', ':']) => return Some(word),
            ('[', _) => depth += 1,
            (']', _) => depth = depth.saturating_sub(1),
            (' ', 0) => word.clear(),
            (_, 0) => word.push(character),
            _ => {}
        }
    }
    None
}
