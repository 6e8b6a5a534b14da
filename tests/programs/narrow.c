// A 32-bit program with no libc.
__attribute__((noipa)) void narrow_work(void) {
    for (volatile unsigned round = 0; round < 400000000; round++) {
    }
}

__attribute__((noipa)) void narrow_main(void) {
    narrow_work();
    __asm__ volatile("int $0x80" : : "a"(1), "b"(0));
}

__asm__(".globl _start; .type _start, @function; _start: xor %ebp, %ebp; call narrow_main; .size _start, . - _start");
