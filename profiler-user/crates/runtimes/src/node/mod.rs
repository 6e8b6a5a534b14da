//! Node, whose V8 engine writes a perf map when it is started with a flag.

use crate::Runtime;
use crate::environment::Variable;
use crate::jit::names::{ShortName, base_name};

/// The kinds of code that V8 lists with a script and a position.
const SCRIPT_KINDS: [&str; 6] =
    ["JS", "LazyCompile", "Function", "Script", "Eval", "InterpretedFunction"];
/// These characters stand before a function's name, and tell which compiler made its code.
const TIER_MARKS: [char; 5] = ['~', '^', '+', '*', '\''];

pub struct Node;

impl Runtime for Node {
    fn name(&self) -> &'static str {
        "Node"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        matches!(file_name, "node" | "nodejs") || file_name.starts_with("libnode.so")
    }

    /// A function is `JS:*name /path/file.js:LINE:COLUMN`.
    fn short_name<'a>(&self, full_name: &'a str) -> Option<ShortName<'a>> {
        let (_, rest) =
            full_name.split_once(':').filter(|(kind, _)| SCRIPT_KINDS.contains(kind))?;
        let rest = rest.trim_start_matches(TIER_MARKS);
        // A name has a space only as in `get size`, while a path may have any number of them.
        let gap = rest.find(" /").or(rest.find(" file:")).or(rest.rfind(' ')).unwrap_or(rest.len());
        let (name, position) = (&rest[..gap], rest[gap..].trim_start());
        let file_and_line = position.rsplit_once(':').map_or(position, |(before, _)| before);
        let file = file_and_line.rsplit_once(':').map_or(file_and_line, |(file, _)| file);
        let name = match name {
            "" => format!("(anonymous) {}", base_name(file_and_line)),
            _ => name.into(),
        };
        Some(ShortName { name, file })
    }

    fn tags_names(&self) -> bool {
        true
    }

    fn environment(&self, can_write: &dyn Fn(&str) -> bool) -> &'static [Variable] {
        // With these options V8 writes to both folders. Where it cannot, it aborts or puts its log
        // on standard output.
        if !can_write(".") || !can_write("/tmp") {
            return &[];
        }
        &[Variable::Options("NODE_OPTIONS", "--perf-basic-prof --interpreted-frames-native-stack")]
    }

    fn jit_symbols_advice(&self) -> &'static str {
        "start Node with --perf-basic-prof --interpreted-frames-native-stack"
    }
}

#[test]
fn a_function_has_the_same_name_in_every_tier() {
    for (full_name, name, file) in [
        ("JS:*'get size /my app/a.js:4:13", "get size", "/my app/a.js"),
        ("LazyCompile:~emit node:events:466:44", "emit", "node:events"),
        ("JS:^ /app/a.js:14:57", "(anonymous) a.js:14", "/app/a.js"),
    ] {
        assert_eq!(Node.short_name(full_name), Some(ShortName { name: name.into(), file }));
    }
}
