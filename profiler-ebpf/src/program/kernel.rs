//! Safe wrappers for kernel memory, per-CPU maps and the clock.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::helpers::{bpf_probe_read_kernel, generated};
use aya_ebpf::maps::PerCpuArray;

/// The flags of the large hash maps that only userspace adds to. Such a map should take memory only
/// as it fills, but before Linux 6.1 a perf event's program may use only preallocated maps.
///
/// An insertion can then fail for lack of memory. Userspace offers a process's mappings or a
/// cgroup's entry again later, and walks through a table that was left out stay deferred.
pub const GROWING_MAP: u32 = if cfg!(feature = "preallocate") { 0 } else { BPF_F_NO_PREALLOC };

/// A kernel pointer whose BTF type the verifier knows, so that reading a member is a plain load.
#[derive(Clone, Copy)]
pub struct BtfPtr(pub *const u8);

impl BtfPtr {
    #[inline(always)]
    pub fn read<T: Copy>(self, offset: u32) -> T {
        // SAFETY: the verifier checks the offset against the kernel's BTF, and a load that faults
        // yields zero.
        unsafe { self.0.wrapping_add(offset as usize).cast::<T>().read_volatile() }
    }

    /// Reads the pointer at `offset`. Returns `None` if it is null.
    #[inline(always)]
    pub fn follow(self, offset: u32) -> Option<Self> {
        let pointer: *const u8 = self.read(offset);
        (!pointer.is_null()).then_some(Self(pointer))
    }
}

/// A kernel pointer that the verifier sees as a plain number, so that each read through it calls
/// `bpf_probe_read_kernel`.
#[derive(Clone, Copy)]
pub struct ProbeReadPtr(pub u64);

impl ProbeReadPtr {
    /// Returns zero if the memory cannot be read.
    #[inline(always)]
    pub fn read<T: Default>(self, offset: u32) -> T {
        // SAFETY: the helper checks the address, and `T` is only ever an integer.
        unsafe { bpf_probe_read_kernel(self.member(offset).0 as *const T) }.unwrap_or_default()
    }

    /// Reads the pointer at `offset`.
    #[inline(always)]
    pub fn follow(self, offset: u32) -> Self {
        Self(self.read(offset))
    }

    /// The address of the member at `offset`.
    #[inline(always)]
    pub fn member(self, offset: u32) -> Self {
        Self(self.0.wrapping_add(offset.into()))
    }

    /// Copies the C string at this address. The bytes of `into` after its NUL stay as they are.
    #[inline(always)]
    pub fn read_string<const N: usize>(self, into: &mut [u8; N]) {
        // SAFETY: the helper checks the address and writes at most `N` bytes.
        unsafe {
            generated::bpf_probe_read_kernel_str(into.as_mut_ptr().cast(), N as u32, self.0 as _);
        }
    }
}

/// Returns this CPU's value in a per-CPU map of one entry.
#[inline(always)]
pub fn on_this_cpu<T>(map: &PerCpuArray<T>) -> Option<&'static mut T> {
    // SAFETY: nothing else uses the value during this run. The kernel never re-enters a program on
    // one CPU, and the CPU probe leaves the maps that it shares with the context switch probe alone
    // while `CpuCounters::is_busy` is set.
    map.get_ptr_mut(0).map(|value| unsafe { &mut *value })
}

/// Nanoseconds on `CLOCK_MONOTONIC`.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { generated::bpf_ktime_get_ns() }
}
