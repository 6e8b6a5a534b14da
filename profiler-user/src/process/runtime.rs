//! Tells which managed runtime a process is, by the files that it has mapped.

use std::path::Path;

/// Of two in one process, the earlier counts: Python often embeds one of the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Runtime {
    Jvm,
    DotNet,
    Node,
    Erlang,
    Php,
    Python,
}

impl Runtime {
    pub fn of_path(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        Some(match name {
            "libjvm.so" => Self::Jvm,
            "libcoreclr.so" => Self::DotNet,
            "node" | "nodejs" => Self::Node,
            _ if name.starts_with("libnode.so") => Self::Node,
            _ if name.starts_with("beam.") => Self::Erlang,
            _ if name.trim_start_matches("lib").starts_with("python3") => Self::Python,
            _ if name.trim_start_matches("lib").starts_with("php") => Self::Php,
            _ => return None,
        })
    }

    pub fn name(self) -> &'static str {
        ["JVM", ".NET", "Node", "Erlang", "PHP", "Python"][self as usize]
    }
}
