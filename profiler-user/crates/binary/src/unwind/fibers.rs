//! Finds the code to which a fiber's first function returns. No call comes before such code, so the byte before it
//! is marked as the root of a stack. The padding before any function is marked too, by [`super::Compiler`].

use profiler_ebpf::unwind::Isa;

/// Returns the offsets in `code` of the trampolines that no padding need precede.
pub fn trampolines(isa: Isa, code: &[u8]) -> impl Iterator<Item = usize> {
    // The code takes back a stack pointer that was planted in a register, and then the next context, as that of
    // `makecontext` does: `mov %rbx, %rsp; mov (%rsp), %rdi`.
    const RESUMES_CONTEXT: [u8; 7] = [0x48, 0x89, 0xdc, 0x48, 0x8b, 0x3c, 0x24];
    // The code follows the jump into the first function, and ends the process: `jmp *%rbx; xor %rdi, %rdi; call`.
    const EXITS: [u8; 6] = [0xff, 0xe3, 0x48, 0x31, 0xff, 0xe8];
    let code = if isa == Isa::X86_64 { code } else { &[] };
    let resuming = memchr::memmem::find_iter(code, &RESUMES_CONTEXT)
        .filter(|at| code[..*at].ends_with(&[0xc3]));
    resuming.chain(memchr::memmem::find_iter(code, &EXITS).map(|at| at + 2))
}
