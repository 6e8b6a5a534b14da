//! Tells which managed runtime a process is, by the files that it has mapped.

use super::{AddressSpace, File, Files, Region};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    Jvm,
    DotNet,
    Node,
    Erlang,
    Php,
    Python,
}

impl Runtime {
    pub fn of_file(file: &File) -> Option<Self> {
        let name = file.path.file_name()?.to_str()?;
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

    /// With the region of the runtime's own code.
    pub fn of(space: &AddressSpace, files: &Files) -> Option<(Self, Region)> {
        let found =
            space.regions().filter_map(|it| Some((Self::of_file(files.get(it.file?))?, *it)));
        // Python often embeds one of the others.
        found.min_by_key(|(runtime, _)| *runtime as u8)
    }

    pub fn name(self) -> &'static str {
        ["JVM", ".NET", "Node", "Erlang", "PHP", "Python"][self as usize]
    }
}
