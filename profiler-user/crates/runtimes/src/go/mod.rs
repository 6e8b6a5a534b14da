//! Go. Its code is native, so the `binary` crate reads its symbols and unwind rules from `pclntab`.

pub mod labels;

use bpfprof_profile::RuntimeHint;

use crate::Runtime;

pub struct Go;

impl Runtime for Go {
    fn name(&self) -> &'static str {
        "Go"
    }

    fn own_heap(&self) -> &'static str {
        "has a heap of its own, which its runtime/pprof package profiles"
    }

    fn start_functions(&self) -> &'static [&'static str] {
        &["runtime.goexit", "runtime.goexit.abi0"]
    }

    fn hints(&self) -> &'static [RuntimeHint] {
        &[RuntimeHint::FrameOutsideFiles {
            sentence: "Go before 1.21 also hides a frame where it calls C",
        }]
    }
}
