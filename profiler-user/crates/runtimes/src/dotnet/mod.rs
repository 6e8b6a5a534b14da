//! .NET. The BPF program walks its frames, and their names come from the metadata of its DLLs. One whose layout is not
//! known writes a perf map and a jitdump file when a variable or its diagnostics socket tells it to.

mod assembly;
mod bounds;
mod diagnostics;
mod inspect;
mod metadata;
mod method;
mod names;
mod pdb;
mod ready_to_run;

use bpfprof_profile::{Function, RuntimeHint};
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::runtimes::clr;

use crate::attach::Attacher;
use crate::environment::Variable;
use crate::inspect::{InspectedProcess, MappedBinary, Recognized};
use crate::jit::names::{ShortName, method_name};
use crate::{Runtime, ScriptFunction, SourceCache};

pub struct DotNet;

impl Runtime for DotNet {
    fn name(&self) -> &'static str {
        ".NET"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name == "libcoreclr.so"
    }

    fn is_launcher(&self, file_name: &str) -> bool {
        file_name == "dotnet"
    }

    fn walker(&self) -> Option<u32> {
        Some(clr::ID)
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
        method::read(instance, frame, process, cache)
    }

    fn jit_memory_file(&self) -> Option<&'static str> {
        Some("/memfd:doublemapper")
    }

    /// On-stack replacement (OSR) swaps in new code for a method while its loop runs. The new code's
    /// frame record returns into the old code and links to the caller's caller, so a walk by frame
    /// pointers finds the method twice and never finds its caller.
    fn hides_caller(&self, callee: &Function, next: &Function) -> bool {
        callee.full_name.ends_with("OSR]") && callee.name == next.name
    }

    /// A method is `instance int64 [App] Busy::Hot(int64)[Tier1]`.
    fn short_name<'a>(&self, full_name: &'a str) -> Option<ShortName<'a>> {
        method_name(full_name)
    }

    fn environment(&self) -> &'static [Variable] {
        &[
            Variable::Setting("DOTNET_PerfMapEnabled", "1"),
            // By default .NET 10 dumps whole blocks of stubs, fails to read one, and stops its
            // jitdump file there.
            Variable::Setting("DOTNET_PerfMapStubGranularity", "2"),
        ]
    }

    fn attacher(&self) -> Option<&'static dyn Attacher> {
        Some(&diagnostics::DiagnosticsClient)
    }

    fn jit_symbols_advice(&self) -> &'static str {
        "start .NET with DOTNET_PerfMapEnabled=1"
    }

    fn hints(&self) -> &'static [RuntimeHint] {
        &[RuntimeHint::PrecompiledFiles {
            extension: ".dll",
            advice: "is precompiled .NET code, which is not read while its process is starting or once it has ended; under --unwind fp, start it with DOTNET_ReadyToRun=0",
        }]
    }
}

#[test]
fn a_method_loses_its_signature_and_a_stub_keeps_its_name() {
    let method = "instance int64 [App] A.List`1[System.__Canon, B]::Add(!0)[Tier1]";
    assert_eq!(DotNet.short_name(method).unwrap().name, "A.List`1::Add");
    assert_eq!(DotNet.short_name("stub CreateHelper<DynamicHelper>"), None);
}
