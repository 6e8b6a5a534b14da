//! Looks in a binary for the places where a process keeps the labels of its threads.

use std::path::Path;

use profiler_ebpf::abi::LabelSources;
use serde::{Deserialize, Serialize};

use super::{MappedBinary, ValidFor, Walkable};

/// OpenTelemetry's thread context. A library or a program that publishes it exports this thread-local variable.
const TRACE_CONTEXT: &str = "otel_thread_ctx_v1";
const SYSTEM_FOLDERS: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];

/// The sources that one binary has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FoundLabels {
    /// The bytes of a [`LabelSources`].
    sources: Walkable<Vec<u8>>,
    pub scope: ValidFor,
}

impl FoundLabels {
    pub fn sources(&self) -> Walkable<LabelSources> {
        self.sources.decoded()
    }
}

/// Whether a file is worth opening. Most mapped files are the distribution's own libraries, and of those only
/// OpenTelemetry's publish a context.
pub fn may_have_labels(path: &Path) -> bool {
    let (folder, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
    let is_multiarch = folder.as_os_str().as_encoded_bytes().ends_with(b"-linux-gnu");
    let is_system = is_multiarch || SYSTEM_FOLDERS.iter().any(|system| folder == Path::new(system));
    let name = name.to_string_lossy();
    path.is_absolute() && (!is_system || name.contains("otel") || name.contains("telemetry"))
}

impl MappedBinary<'_> {
    pub fn find_labels(mut self) -> FoundLabels {
        let go = crate::go::labels::find(&mut self);
        let is_exported = self.exported(TRACE_CONTEXT).is_some();
        let context = is_exported.then(|| self.thread_local(TRACE_CONTEXT));
        let sources = match (go, context) {
            (None, None) => Walkable::Never,
            (None, Some(None)) => Walkable::NotYet,
            _ => Walkable::Yes(LabelSources {
                process_key: 0,
                go: go.unwrap_or_default(),
                has_trace_context: context.flatten().is_some().into(),
                trace_context: context.flatten().unwrap_or_default(),
            }),
        };
        let sources = sources.map(|sources| bytemuck::bytes_of(&sources).to_vec());
        FoundLabels { sources, scope: self.scope }
    }
}
