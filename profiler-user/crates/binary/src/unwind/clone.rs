//! Finds the `clone` system call with which libc starts a thread. The parent and the child return
//! from it at the same address but on different stacks, which CFI cannot express. On x86-64 glibc ends
//! its CFI just before the call, and on arm64 the CFI describes only the parent.

use std::ops::Range;

use profiler_ebpf::unwind::{Isa, Rule, base};

use super::function_entry_rule;

/// No range that [`find`] returns is longer than this.
pub const MAX_BYTES: u64 = 16;

/// The rule's operand is the index in `pt_regs` of the system call's result, `x0` or `rax`, by which
/// the unwinder tells the child from the parent.
pub fn rule(isa: Isa) -> Rule {
    let operand = if isa == Isa::Arm64 { 0 } else { 10 };
    Rule { base: base::CLONE, operand, ..function_entry_rule(isa) }
}

/// Returns the ranges of `code` from each `clone` call up to the branch that separates the threads.
pub fn find(isa: Isa, code: &[u8]) -> Vec<Range<usize>> {
    if isa == Isa::Arm64 { arm64(code) } else { x86_64(code) }
}

fn x86_64(code: &[u8]) -> Vec<Range<usize>> {
    // The code is `syscall; test %rax, %rax`, then a short or long `jl`, then a `je` over a `ret`.
    const CALL: [u8; 5] = [0x0f, 0x05, 0x48, 0x85, 0xc0];
    let extent = |start: usize| match code[start + CALL.len()..] {
        [0x7c, _, 0x74, 0x01, 0xc3, ..] => Some(start..start + CALL.len() + 5),
        [0x0f, 0x8c, _, _, _, _, 0x74, 0x01, 0xc3, ..] => Some(start..start + CALL.len() + 9),
        _ => None,
    };
    // In musl it is `syscall; test %eax, %eax`, then a `jne` over the child's `xor %ebp, %ebp`.
    const MUSL_CALL: [u8; 5] = [0x0f, 0x05, 0x85, 0xc0, 0x75];
    let in_musl = memchr::memmem::find_iter(code, &MUSL_CALL)
        .filter(|start| matches!(code[start + MUSL_CALL.len()..], [_, 0x31, 0xed, ..]));
    memchr::memmem::find_iter(code, &CALL)
        .filter_map(extent)
        .chain(in_musl.map(|start| start..start + 8))
        .collect()
}

fn arm64(code: &[u8]) -> Vec<Range<usize>> {
    // The code is `mov x8, #220` (clone) or `#435` (clone3), then `svc 0`, then `cmp x0, #0` and a `b.eq`, or a `cbz x0`.
    const CALL: [u8; 4] = [0x01, 0, 0, 0xd4];
    let word = |at: usize| Some(u32::from_le_bytes(*code.get(at..)?.first_chunk()?));
    let extent = |start: usize| {
        let is_clone = [0xd280_1b88, 0xd280_3668].contains(&word(start.checked_sub(4)?)?);
        match word(start + 4).filter(|_| is_clone)? {
            0xf100_001f => {
                (word(start + 8)? & 0xff00_001f == 0x5400_0000).then_some(start..start + 12)
            }
            next => (next & 0xff00_001f == 0xb400_0000).then_some(start..start + 8),
        }
    };
    memchr::memmem::find_iter(code, &CALL).filter_map(extent).collect()
}

#[test]
fn the_call_is_found_on_both_architectures_and_other_calls_are_not() {
    let clone3 = b"\xb8\xb3\x01\0\0\x0f\x05\x48\x85\xc0\x7c\x18\x74\x01\xc3\x31\xed";
    assert_eq!(x86_64(clone3).pop(), Some(5..15));
    assert!(x86_64(&clone3[..14]).is_empty());
    let words = |first: u32| [first, 0xd400_0001, 0xf100_001f, 0x5400_0060].map(u32::to_le_bytes);
    assert_eq!(arm64(words(0xd280_1b88).as_flattened()).pop(), Some(4..16));
    assert!(arm64(words(0xd280_0808).as_flattened()).is_empty());
}
