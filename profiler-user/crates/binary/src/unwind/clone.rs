//! Finds the `clone` system call with which libc starts a thread. The parent and the child return
//! from it at the same address but on different stacks, which CFI cannot express. On x86-64 glibc ends
//! its CFI just before the call, and on arm64 the CFI describes only the parent.

use std::ops::Range;

use profiler_ebpf::unwind::{Isa, Rule, base};

use super::function_entry_rule;

/// No range that this module returns ends further than this from its call.
pub const MAX_BYTES: u64 = 32;

const MUSL_BYTES: usize = 8;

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

/// On x86-64, musl has `syscall; test %eax, %eax`, then a `jne` over the child's code, which starts with `xor %ebp, %ebp`.
fn in_musl(code: &[u8]) -> impl Iterator<Item = usize> {
    const CALL: &[u8] = &[0x0f, 0x05, 0x85, 0xc0, 0x75];
    memchr::memmem::find_iter(code, CALL)
        .filter(|start| matches!(code[start + CALL.len()..], [_, 0x31, 0xed, ..]))
}

/// Returns the code that only the child runs, which is the root of its stack. musl's build derives its debug info from
/// the assembly, and that describes this code as if it were the parent's.
pub fn child_code(isa: Isa, code: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let up_to_parent = |start: usize| start + MUSL_BYTES..start + 6 + usize::from(code[start + 5]);
    let all = in_musl(if isa == Isa::Arm64 { &[] } else { code }).map(up_to_parent);
    all.filter(|child| !child.is_empty() && child.len() + MUSL_BYTES <= MAX_BYTES as usize)
}

fn x86_64(code: &[u8]) -> Vec<Range<usize>> {
    // The code is `syscall; test %rax, %rax`, then a short or long `jl`, then a `je` over a `ret`.
    const CALL: [u8; 5] = [0x0f, 0x05, 0x48, 0x85, 0xc0];
    let extent = |start: usize| match code[start + CALL.len()..] {
        [0x7c, _, 0x74, 0x01, 0xc3, ..] => Some(start..start + CALL.len() + 5),
        [0x0f, 0x8c, _, _, _, _, 0x74, 0x01, 0xc3, ..] => Some(start..start + CALL.len() + 9),
        _ => None,
    };
    memchr::memmem::find_iter(code, &CALL)
        .filter_map(extent)
        .chain(in_musl(code).map(|start| start..start + MUSL_BYTES))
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
