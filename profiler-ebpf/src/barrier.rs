/// Returns `value`, and hides from the compiler where it came from.
///
/// The compiler removes a bounds check that it can prove unnecessary, or makes it on a copy of the
/// value. The BPF verifier must see the check on the very register that is then used as an index.
#[cfg(target_arch = "bpf")]
#[inline(always)]
pub fn barrier(mut value: usize) -> usize {
    // SAFETY: the instruction only adds zero to a register. (The verifier rejects the line
    // information of an `asm!` that has no instruction.)
    unsafe { core::arch::asm!("{0} += 0", inout(reg) value, options(nomem, nostack)) };
    value
}

/// Returns `value`. Only the BPF verifier needs a compiler barrier here.
#[cfg(not(target_arch = "bpf"))]
#[inline(always)]
pub fn barrier(value: usize) -> usize {
    value
}

/// Returns zero, to clear a few words with. For a zero that it can see, the compiler calls a `memset`
/// that writes one byte at a time.
#[inline(always)]
pub fn opaque_zero() -> u64 {
    barrier(0) as u64
}

/// Returns all ones if `a <= b`, and otherwise zero. It has no branch, because the verifier would
/// follow both sides of one at every level of a binary search.
#[inline(always)]
pub fn mask_if_at_most(a: u64, b: u64) -> usize {
    !barrier(((b.wrapping_sub(a) as i64) >> 63) as usize)
}

/// Returns `value`, of which the verifier then knows no more than it does of `unknown`. An old verifier checks a
/// loop's body again for each range that the loop's variables can have, unless they pass through here.
#[inline(always)]
pub fn untracked(value: u64, unknown: u64) -> u64 {
    (barrier(value.wrapping_add(unknown) as usize) as u64).wrapping_sub(unknown)
}
