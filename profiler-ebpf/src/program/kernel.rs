//! Safe wrappers for kernel memory, per-CPU maps and the clock.

use core::ffi::c_void;

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::helpers::generated;
use aya_ebpf::maps::PerCpuArray;

/// The flags of the large hash maps that only userspace adds to. Such a map should take memory only
/// as it fills, but before Linux 6.1 a perf event's program may use only preallocated maps.
///
/// An insertion can then fail for lack of memory. Userspace offers a process's mappings or a
/// cgroup's entry again later, and walks through a table that was left out stay deferred.
pub const GROWING_MAP: u32 = if cfg!(feature = "compat") { 0 } else { BPF_F_NO_PREALLOC };

#[inline(always)]
pub fn has_typed_task() -> bool {
    !cfg!(feature = "compat") || config!(has_typed_task) != 0
}

#[inline(always)]
pub fn has_task_registers() -> bool {
    !cfg!(feature = "compat") || config!(has_task_registers) != 0
}

/// The context of a probe. The verifier knows its layout, so that reading a member is a plain load.
#[derive(Clone, Copy)]
pub struct ContextPtr(pub *mut c_void);

impl ContextPtr {
    #[inline(always)]
    pub fn read<T: Copy>(self, offset: u32) -> T {
        // SAFETY: the verifier checks the offset against the type of the program.
        unsafe { self.0.wrapping_byte_add(offset as usize).cast::<T>().read_volatile() }
    }
}

/// The current task or that of an iterator, or a kernel struct that it leads to. Where the kernel gives the verifier the
/// task's BTF type, reading a member is a plain load. Elsewhere it calls a helper.
#[derive(Clone, Copy)]
pub struct BtfPtr(pub *const u8);

impl BtfPtr {
    /// Returns zero if the memory cannot be read.
    #[inline(always)]
    pub fn read<T: Copy>(self, offset: u32) -> T {
        if !has_typed_task() {
            return ProbeReadPtr(self.0 as u64).read(offset);
        }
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
    pub fn read<T: Copy>(self, offset: u32) -> T {
        let mut value = core::mem::MaybeUninit::<T>::uninit();
        let (into, from) = (value.as_mut_ptr().cast(), self.member(offset).0 as _);
        // SAFETY: the helper checks the address and writes zeros if it fails, and `T` is only ever
        // an integer or a pointer. Not testing its result spares the verifier a branch.
        unsafe {
            generated::bpf_probe_read_kernel(into, size_of::<T>() as u32, from);
            value.assume_init()
        }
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
    // one CPU, and each probe leaves the maps that it shares with other probes alone
    // while `CpuCounters::is_busy` is set.
    map.get_ptr_mut(0).map(|value| unsafe { &mut *value })
}

/// Nanoseconds on `CLOCK_MONOTONIC`.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { generated::bpf_ktime_get_ns() }
}

/// Copies a large value by a helper. The compiler would make two instructions for each word, and the
/// time that a program takes to load grows with its length.
#[inline(always)]
pub fn copy<T: bytemuck::Pod>(from: &T, into: &mut T) {
    let (from, into) = (core::ptr::from_ref(from).cast(), core::ptr::from_mut(into).cast());
    // SAFETY: both references cover a whole `T`, for which any bytes are valid.
    unsafe { generated::bpf_probe_read_kernel(into, size_of::<T>() as u32, from) };
}
