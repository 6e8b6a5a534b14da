//! The HotSpot JVM, which from version 17 on writes a perf map when it is asked to.

mod attach;
mod flags;

use bpfprof_profile::RuntimeHint;

use crate::Runtime;
use crate::attach::Attacher;
use crate::environment::Variable;
use crate::jit::names::{ShortName, method_name};

pub struct Jvm;

impl Runtime for Jvm {
    fn name(&self) -> &'static str {
        "JVM"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name == "libjvm.so"
    }

    /// A method is `long Busy.hot(long)`.
    fn short_name<'a>(&self, full_name: &'a str) -> Option<ShortName<'a>> {
        method_name(full_name)
    }

    fn environment(&self, _can_write: &dyn Fn(&str) -> bool) -> &'static [Variable] {
        // The first option lets a JVM start even if it is too old to know the last one.
        &[Variable::Options(
            "JAVA_TOOL_OPTIONS",
            "-XX:+IgnoreUnrecognizedVMOptions -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit",
        )]
    }

    fn attacher(&self) -> Option<&'static dyn Attacher> {
        Some(&attach::HotSpotAttacher)
    }

    fn jit_symbols_advice(&self) -> &'static str {
        "the JVM ended or was busy before it had listed this code; start it with -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit"
    }

    fn hints(&self) -> &'static [RuntimeHint] {
        &[RuntimeHint::FramePointerOption { runtime: "JVM", option: "-XX:+PreserveFramePointer" }]
    }
}

#[test]
fn a_method_loses_its_signature_and_a_stub_keeps_its_name() {
    let method = "long[] app.Busy$1.hot(long, java.lang.String)";
    assert_eq!(Jvm.short_name(method).unwrap().name, "app.Busy$1.hot");
    assert_eq!(Jvm.short_name("StubRoutines (2)"), None);
}
