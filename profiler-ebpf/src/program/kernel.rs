//! Safe ways to read kernel memory and to loop, in the forms that the verifier accepts.

use core::ffi::c_void;

use aya_ebpf::helpers::{bpf_loop, bpf_probe_read_kernel, bpf_probe_read_user, generated};
use aya_ebpf::maps::PerCpuArray;

/// Reads memory now, whatever the compiler thinks is in it.
#[inline(always)]
pub fn fresh<T: Copy>(field: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(field) }
}

/// Hides a value's origin, so that the compiler keeps a bounds check that the verifier needs and
/// makes it on the register that is then used.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: adds zero to a register.
    unsafe { core::arch::asm!("{0} += 0", inout(reg) value, options(nomem, nostack)) };
    value
}

/// `0..count`, for a loop that is not unrolled. The time to load a program grows with its length.
#[inline(always)]
pub fn rolled(count: usize) -> core::ops::Range<usize> {
    0..opaque(count)
}

/// A kernel pointer whose type the verifier knows, so that reading a member is a plain load.
#[derive(Clone, Copy)]
pub struct Typed(pub *const u8);

impl Typed {
    #[inline(always)]
    pub fn read<T: Copy>(self, offset: u32) -> T {
        // SAFETY: the verifier checks the offset against the kernel's BTF, and a load that faults
        // yields zero.
        unsafe { self.0.wrapping_add(offset as usize).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    pub fn follow(self, offset: u32) -> Option<Self> {
        let pointer: *const u8 = self.read(offset);
        (!pointer.is_null()).then_some(Self(pointer))
    }
}

/// A kernel pointer that is only a number to the verifier. Each read calls a helper.
#[derive(Clone, Copy)]
pub struct Untyped(pub u64);

impl Untyped {
    /// Zero if the memory cannot be read.
    #[inline(always)]
    pub fn read<T: Default>(self, offset: u32) -> T {
        // SAFETY: the helper checks the address, and `T` is only ever an integer.
        unsafe { bpf_probe_read_kernel(self.member(offset).0 as *const T) }.unwrap_or_default()
    }

    #[inline(always)]
    pub fn follow(self, offset: u32) -> Self {
        Self(self.read(offset))
    }

    #[inline(always)]
    pub fn member(self, offset: u32) -> Self {
        Self(self.0.wrapping_add(offset.into()))
    }

    /// Copies the string that starts here, leaving the bytes after its terminator as they are.
    #[inline(always)]
    pub fn read_string<const N: usize>(self, into: &mut [u8; N]) {
        // SAFETY: the helper checks the address and writes at most `N` bytes.
        unsafe {
            generated::bpf_probe_read_kernel_str(into.as_mut_ptr().cast(), N as u32, self.0 as _);
        }
    }
}

/// This CPU's value in a one-entry map. The kernel never re-enters a program on one CPU, and a sample
/// keeps out of the maps that a switch of tasks shares with it while `Counters::is_busy`.
#[inline(always)]
pub fn on_this_cpu<T>(map: &PerCpuArray<T>) -> Option<&'static mut T> {
    // SAFETY: nothing else uses the value during this run, as said above.
    map.get_ptr_mut(0).map(|value| unsafe { &mut *value })
}

/// The body of a loop that the verifier checks once, however often it runs.
pub trait Loop {
    /// Returns whether to go on.
    fn round(&mut self) -> bool;

    #[inline(always)]
    fn repeat(&mut self, at_most: u32)
    where
        Self: Sized,
    {
        extern "C" fn callback<L: Loop>(_index: u64, state: &mut L) -> u64 {
            // Older verifiers must see a literal 0 or 1 here.
            opaque(usize::from(!state.round())) as u64 & 1
        }
        // SAFETY: the callback has the signature that the helper calls, and `self` outlives it.
        unsafe {
            bpf_loop(at_most, callback::<Self> as *mut c_void, (&raw mut *self).cast(), 0);
        }
    }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { generated::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn read_user<T>(address: u64) -> Option<T> {
    // SAFETY: the helper checks the address, and `T` is only ever integers.
    unsafe { bpf_probe_read_user(address as *const T) }.ok()
}
