//! The program's entry points, one file for each source of events.
//!
//! To add a kind of sample, write a probe that checks the filters and then calls
//! [`crate::record::begin`], [`crate::stack::walk_kernel`] and
//! [`crate::stack::walk_user_and_send`], as [`cpu`] does.

/// Declares a tracepoint's program as a plain function, which userspace links only if it needs it. aya would link it for
/// every recording.
macro_rules! tracepoint_function {
    (fn $name:ident($context:ident) $body:block) => {
        tracepoint_function!(stringify!($name), |$context| $body);
    };
    ($name:expr, $body:expr) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            extern "C" fn entry(context: *mut core::ffi::c_void) -> u32 {
                $crate::probes::run(&aya_ebpf::programs::RawTracePointContext::new(context), $body);
                0
            }
        };
    };
}

#[inline(always)]
fn run<T>(context: &RawTracePointContext, body: impl FnOnce(&RawTracePointContext) -> T) {
    body(context);
}

/// Declares the entry points of a tracepoint's probe that takes samples: a plain one, one for `-v`, and one for a kernel
/// without tail calls. `$name` is a function like [`cpu::take_sample`].
macro_rules! sampling_tracepoint {
    ($name:ident) => {
        sampling_tracepoint!(
            $name,
            "",
            false,
            Runtimes::OnDemand(&$crate::stack::runtime::TRACEPOINT_RUNTIMES)
        );
        sampling_tracepoint!(
            $name,
            "_and_log",
            true,
            Runtimes::OnDemand(&$crate::stack::runtime::TRACEPOINT_RUNTIMES)
        );
        #[cfg(feature = "compat")]
        sampling_tracepoint!($name, "_with_runtimes", true, Runtimes::Linked);
    };
    ($name:ident, $suffix:literal, $may_log:literal, $runtimes:expr) => {
        tracepoint_function!(concat!(stringify!($name), $suffix), |context| $name::<$may_log>(
            context, $runtimes
        ));
    };
}

use aya_ebpf::programs::RawTracePointContext;

mod cpu;
mod irq;
mod ksym;
mod sched;
