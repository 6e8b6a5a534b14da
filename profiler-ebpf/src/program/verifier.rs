//! Reads and loops in the forms that the BPF verifier accepts, and checks quickly.

use core::ffi::c_void;

use aya_ebpf::helpers::bpf_loop;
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

/// The body of a `bpf_loop`, which the verifier checks once, however often it runs.
pub trait LoopBody {
    /// Runs one iteration, and returns whether the loop goes on.
    fn iterate(&mut self) -> bool;

    #[inline(always)]
    fn repeat(&mut self, at_most: u32)
    where
        Self: Sized,
    {
        extern "C" fn callback<L: LoopBody>(_index: u64, body: &mut L) -> u64 {
            // Older verifiers must be able to see that the result is 0 or 1.
            barrier(usize::from(!body.iterate())) as u64 & 1
        }
        // SAFETY: the callback has the signature that the helper calls, and `self` outlives it.
        unsafe {
            bpf_loop(at_most, callback::<Self> as *mut c_void, (&raw mut *self).cast(), 0);
        }
    }
}
