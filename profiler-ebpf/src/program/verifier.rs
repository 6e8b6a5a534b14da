//! Reads and loops in the forms that the BPF verifier accepts, and checks quickly.

use profiler_ebpf::barrier;

/// Reads memory even if the compiler thinks that it knows the value, like the kernel's `READ_ONCE`.
#[inline(always)]
pub fn read_once<T: Copy>(field: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(field) }
}

/// Returns `0..count`, for a loop that the compiler must not unroll. The time that a program takes
/// to load grows with its length.
#[inline(always)]
pub fn no_unroll(count: usize) -> core::ops::Range<usize> {
    0..barrier(count)
}

/// Declares a function that the verifier checks once and by itself, however often it is called. The
/// kernel calls this a global function. It can take only integers, so it finds its state in a map.
macro_rules! global_function {
    ($(#[$doc:meta])* $visibility:vis fn $name:ident($($argument:ident: $type:ty),*) -> bool $body:block) => {
        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name($($argument: $type),*) -> bool {
            #[inline(always)]
            fn body($($argument: $type),*) -> bool $body

            #[unsafe(export_name = stringify!($name))]
            #[inline(never)]
            extern "C" fn $name($($argument: $type),*) -> u32 {
                body($($argument),*).into()
            }
            $name($($argument),*) != 0
        }
    };
}

/// Declares a function that calls the global function `$step` until that returns false, and at most
/// `$side * $side` times. It returns true if the calls ran out.
///
/// The verifier follows every iteration of a loop, so two short loops are nested. Unlike `bpf_loop`,
/// this works on every kernel that we support.
macro_rules! bounded_loop {
    ($visibility:vis fn $name:ident($($argument:ident: $type:ty)?), $round:ident: $side:literal squared times $step:ident) => {
        global_function! {
            fn $round($($argument: $type)?) -> bool {
                $crate::verifier::no_unroll($side).all(|_| $step($($argument)?))
            }
        }
        global_function! {
            $visibility fn $name($($argument: $type)?) -> bool {
                $crate::verifier::no_unroll($side).all(|_| $round($($argument)?))
            }
        }
    };
}
