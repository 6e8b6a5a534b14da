//! The HotSpot JVM. The BPF program walks its frames, by the layout that the JVM itself publishes. One whose
//! layout is not known writes a perf map when it is asked to.

mod attach;
mod compiled;
mod flags;
mod inspect;
mod method;
mod numbers;
mod polls;
mod structs;

use bpfprof_profile::RuntimeHint;
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::hotspot::{self, HotSpot, Layout, frame_kind};

use crate::attach::Attacher;
use crate::inspect::{MappedBinary, Recognized};
use crate::jit::names::{ShortName, method_name};
use crate::{Runtime, ScriptFunction, script};

/// Stands for the outer frames of a virtual thread, which the JVM has not copied back to the stack.
const ON_HEAP: &str = "[frames on the heap]";

pub struct Jvm;

impl Runtime for Jvm {
    fn name(&self) -> &'static str {
        "JVM"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name == "libjvm.so"
    }

    fn is_launcher(&self, file_name: &str) -> bool {
        ["java", "javac", "mvn", "gradle"].contains(&file_name)
    }

    fn walker(&self) -> Option<u32> {
        Some(hotspot::ID)
    }

    fn walks_jit_code(&self) -> bool {
        true
    }

    fn inspect(&self, binary: &mut MappedBinary) -> Option<Recognized> {
        inspect::inspect(binary)
    }

    fn function(
        &self,
        instance: &RuntimeInstance,
        frame: &RuntimeFrame,
        memory: &mut dyn Memory,
    ) -> Option<ScriptFunction> {
        let layout: &Layout = instance.layout();
        match frame.owner {
            frame_kind::INTERPRETED => {
                script::read::<HotSpot>(instance, frame, memory, |_, spans, memory| {
                    method::from_spans(&layout.at, spans, memory)
                })
            }
            frame_kind::ON_HEAP => Some(ScriptFunction::named(ON_HEAP)),
            _ => compiled::read(layout, frame, memory),
        }
    }

    fn frame_pointer_option(&self) -> Option<&'static str> {
        Some("PreserveFramePointer")
    }

    /// A method is `long Busy.hot(long)`.
    fn short_name<'a>(&self, full_name: &'a str) -> Option<ShortName<'a>> {
        method_name(full_name)
    }

    fn attacher(&self) -> Option<&'static dyn Attacher> {
        Some(&attach::HotSpotAttacher)
    }

    fn jit_symbols_advice(&self) -> &'static str {
        "the JVM ended or was busy before it had listed this code; start it with -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit"
    }

    fn hints(&self) -> &'static [RuntimeHint] {
        &[
            RuntimeHint::FramePointerOption {
                runtime: "a JVM under --unwind fp",
                option: "-XX:+PreserveFramePointer",
            },
            RuntimeHint::ApproximateLines {
                extension: ".java",
                sentence: "Lines and inlined methods are approximate, unless the JVM ran with -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints.",
            },
            RuntimeHint::LockFunctions {
                parts: &[
                    "ObjectMonitor::enter",
                    "ObjectMonitor::EnterI",
                    "AbstractQueuedSynchronizer.acquire",
                ],
            },
        ]
    }
}

#[test]
fn a_method_loses_its_signature_and_a_stub_keeps_its_name() {
    let method = "long[] app.Busy$1.hot(long, java.lang.String)";
    assert_eq!(Jvm.short_name(method).unwrap().name, "app.Busy$1.hot");
    assert_eq!(Jvm.short_name("StubRoutines (2)"), None);
}
