//! Perl 5, built with threads. The BPF program walks the interpreter's contexts.

use bpfprof_profile::text::until_nul;
use bpfprof_profile::{Function, RuntimeHint};
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::perl::function::{SORT_BLOCK, span};
use profiler_ebpf::unwind::runtimes::perl::{self, Layout};

use crate::inspect::{MappedBinary, Recognized, Walkable};
use crate::layouts::Row;
use crate::{Evaluator, Runtime, ScriptFunction, script};

const LAYOUTS: &str = include_str!("layouts.txt");
const EVALUATOR: &str = "Perl_runops_standard";

/// Perl keeps a name in Latin-1 if it can, and otherwise in UTF-8.
fn name(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes)
        .unwrap_or_else(|error| error.as_bytes().iter().map(|byte| char::from(*byte)).collect())
}

pub struct Perl;

impl Runtime for Perl {
    fn name(&self) -> &'static str {
        "Perl"
    }

    fn own_heap(&self) -> &'static str {
        "keeps values in arenas of its own, and only their contents come from malloc"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name == "perl"
            || ["perl5", "libperl.so"].iter().any(|start| file_name.starts_with(start))
    }

    fn walker(&self) -> Option<u32> {
        Some(perl::ID)
    }

    fn inspect(&self, binary: &mut MappedBinary) -> Option<Recognized> {
        let evaluator = binary.exported(EVALUATOR)?;
        let [minor, patch] =
            ["PL_version", "PL_subversion"].map(|name| binary.constant_bytes(name)?.first());
        let version = format!("5.{}.{}", minor?, patch?);
        // A build without threads has no key, and other structs.
        let (Some(row), Some(key)) = (Row::of(LAYOUTS, &version), binary.global("PL_thr_key"))
        else {
            return Some(Recognized { version, walk: Walkable::Never });
        };
        let mut ranges = binary.with_cold_part(evaluator);
        ranges[2] = binary.symbol("Perl_runops_debug").unwrap_or_default();
        let walk = binary.first_pthread_keys().and_then(|keys| {
            let layout = Layout::from_names(|name| match name {
                "word_stride" => Some(keys.stride),
                "word_count" => Some(keys.count),
                _ => row.get(name),
            });
            layout.map_or(Walkable::Never, |layout| {
                Walkable::Yes(RuntimeInstance {
                    walker: perl::ID,
                    evaluator_ranges: 3,
                    ranges,
                    state: keys.first,
                    other: key,
                    ..RuntimeInstance::default().with_layout(layout)
                })
            })
        });
        Some(Recognized { version, walk })
    }

    fn function(
        &self,
        instance: &RuntimeInstance,
        frame: &RuntimeFrame,
        memory: &mut dyn Memory,
    ) -> Option<ScriptFunction> {
        script::read::<perl::Perl>(instance, frame, memory, |frame, spans, memory| {
            let mut path = script::text_bytes(spans[span::FILE], memory)?;
            if !path.contains(&0) {
                path.extend(script::text_bytes(spans[span::REST_OF_FILE], memory)?);
            }
            let [sub, package] = [span::NAME, span::PACKAGE]
                .map(|index| script::text_bytes(spans[index], memory).map(name));
            let (sub, package, file) = (sub?, package?, until_nul(&path));
            Some(ScriptFunction::by_line(if frame.id == SORT_BLOCK {
                Function::in_file("sort block", file)
            } else if sub.is_empty() && file.starts_with("(eval ") {
                // The number in the name of an evaluated string would make each a function of its own.
                Function::in_file("(eval)", "(eval)".into())
            } else {
                script::qualified(&package, &sub, file)
            }))
        })
    }

    fn evaluator(&self) -> Evaluator {
        Evaluator::Reenters
    }

    fn hints(&self) -> &'static [RuntimeHint] {
        &[RuntimeHint::InterpreterLoop {
            function: EVALUATOR,
            advice: "Perl's functions are symbolized under --unwind auto, in builds with threads",
        }]
    }
}
