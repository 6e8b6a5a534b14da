//! The program's entry points, one file for each source of events.
//!
//! To add a kind of sample, write a probe that checks the filters and then calls
//! [`crate::record::begin`], [`crate::stack::walk_kernel`] and
//! [`crate::stack::walk_user_and_send`], as [`cpu`] does.

/// Declares the program of a tracepoint or a uprobe as a plain function, which userspace links only if it needs it. aya would
/// link it for every recording. It returns 1, since 0 would keep a tracepoint's event from every other user of perf.
macro_rules! probe_function {
    (fn $name:ident($context:ident) $body:block) => {
        probe_function!(stringify!($name), |$context| $body);
    };
    ($name:expr, $body:expr) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            extern "C" fn entry(context: *mut core::ffi::c_void) -> u32 {
                $crate::probes::run(&aya_ebpf::programs::RawTracePointContext::new(context), $body);
                1
            }
        };
    };
}

#[inline(always)]
fn run<T>(context: &RawTracePointContext, body: impl FnOnce(&RawTracePointContext) -> T) {
    body(context);
}

/// Declares the entry points of such a probe that takes samples: a plain one, one for `-v`, and one for a kernel without
/// tail calls. `$name` is a function like [`cpu::take_sample`], and `$programs` the array of runtimes for its type of program.
macro_rules! sampling_probe {
    ($name:ident, $programs:ident) => {
        sampling_probe!($name, "", false, Runtimes::OnDemand(&$crate::stack::runtime::$programs));
        sampling_probe!(
            $name,
            "_and_log",
            true,
            Runtimes::OnDemand(&$crate::stack::runtime::$programs)
        );
        #[cfg(feature = "compat")]
        sampling_probe!($name, "_with_runtimes", true, Runtimes::Linked);
    };
    ($name:ident, $suffix:literal, $may_log:literal, $runtimes:expr) => {
        probe_function!(concat!(stringify!($name), $suffix), |context| $name::<$may_log>(
            context, $runtimes
        ));
    };
}

use aya_ebpf::programs::RawTracePointContext;

mod alloc;
mod cpu;
mod event;
mod irq;
mod ksym;
mod sched;
