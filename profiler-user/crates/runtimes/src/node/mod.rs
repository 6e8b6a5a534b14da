//! Node. The BPF program walks the frames of its engine, V8, by the layout that V8 publishes for debuggers. One whose
//! layout is not known writes a perf map when it is started with a flag.

mod compiled;
mod function;
mod heap;
mod inspect;
mod positions;

use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::runtimes::v8::{self, FrameKind};

use crate::blocks::CachedBlocks;
use crate::inspect::{InspectedProcess, MappedBinary, Recognized};
use crate::jit::names::ShortName;
use crate::{Runtime, ScriptFunction, SourceCache};
use heap::Heap;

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

    fn walker(&self) -> Option<u32> {
        Some(v8::ID)
    }

    fn walks_jit_code(&self) -> bool {
        true
    }

    fn inspect(&self, binary: &mut MappedBinary) -> Option<Recognized> {
        inspect::inspect(binary)
    }

    fn live_function(
        &self,
        instance: &RuntimeInstance,
        frame: &RuntimeFrame,
        process: &mut dyn InspectedProcess,
        cache: &mut SourceCache,
    ) -> Option<ScriptFunction> {
        let mut heap = Heap::new(instance, CachedBlocks::new(process), cache);
        let found = match FrameKind::of(frame) {
            FrameKind::Function => heap.interpreted(frame)?,
            FrameKind::Compiled => heap.compiled(frame)?,
            FrameKind::WebAssembly => return Some(ScriptFunction::named("[wasm]")),
        };
        // The collector may have moved or freed an object while it was being read.
        heap.memory.forget();
        heap.has_function_of(frame).then_some(found)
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
        let name = if name.is_empty() { function::anonymous(file_and_line) } else { name.into() };
        Some(ShortName { name, file })
    }

    fn tags_names(&self) -> bool {
        true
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
