// assembly NAME SECONDS: x86-64 code whose frames are found in unusual ways, and the libraries that have such code.
#include "work.h"
#include <gmp.h>
#include <string.h>

static double seconds;
#define BUSY while (cpu_seconds() < seconds)

// Calls `inner` on an aligned stack, and keeps the old stack pointer in r13.
void by_register(void (*inner)(void));
asm(".globl by_register\n.type by_register, @function\nby_register: .cfi_startproc\n"
    "push %r13\n.cfi_def_cfa_offset 16\n.cfi_offset %r13, -16\n"
    "mov %rsp, %r13\n.cfi_def_cfa_register %r13\n"
    "sub $200, %rsp\nand $-64, %rsp\ncall *%rdi\n"
    "mov %r13, %rsp\n.cfi_def_cfa_register %rsp\npop %r13\n.cfi_def_cfa_offset 8\nret\n"
    ".cfi_endproc\n.size by_register, . - by_register");

// Has no table, and spins with `planted` in place of its return address. Nothing in its code shows that.
void disguised(long rounds, void *planted, long zero);
asm(".globl disguised\n.type disguised, @function\ndisguised:\n"
    "lea (%rsp,%rdx), %rcx\nmov (%rcx), %r8\nmov %rsi, (%rcx)\n"
    "1: dec %rdi\njnz 1b\nmov %r8, (%rcx)\nret\n.size disguised, . - disguised");

// Runs `start` on another stack, with `planted` as its return address or, if that is 1, under a trampoline.
void enter_fiber(void *top, void (*start)(void), void *planted);
asm(".globl enter_fiber\n.type enter_fiber, @function\nenter_fiber:\n"
    "mov %rdi, %rsp\nmov %rsi, %r12\nlea 1f(%rip), %rax\ncmp $1, %rdx\nje 2f\npush %rdx\nmov %rsi, %rax\n2: jmp *%rax\n"
    "1: call *%r12\nud2\n.size enter_fiber, . - enter_fiber");

FRAME void work(void) {
    for (volatile int round = 0; round < 100000; round++) {}
}

FRAME void clobbering(void) {
    asm volatile("mov $1, %%r13" ::: "r13");
    work();
    asm volatile("");
}

FRAME void decoy(void) { asm volatile(".fill 16, 1, 0x90"); }

FRAME void multiplying(void) {
    mpz_t base, factor, modulus, result;
    mpz_inits(base, factor, modulus, result, NULL);
    mpz_ui_pow_ui(base, 11, 1200), mpz_ui_pow_ui(factor, 13, 1100), mpz_ui_pow_ui(modulus, 17, 900);
    BUSY {
        mpz_powm(result, base, factor, modulus);
        for (int round = 0; round < 5000; round++) mpz_mul(result, base, factor);
    }
}

// These are the functions of Boost.Context.
typedef struct { void *from, *data; } transfer;
transfer jump_fcontext(void *to, void *data);
void *make_fcontext(void *top, size_t bytes, void (*start)(transfer));

FRAME void fiber_start(transfer scheduler) {
    for (;;) work(), scheduler = jump_fcontext(scheduler.from, 0);
}

FRAME void own_start(void) {
    BUSY work();
    _exit(0);
}

int main(int argc, char **argv) {
    seconds = atof(argv[2]);
#define WHEN(name) if (!strcmp(argv[1], name))
    WHEN("register") BUSY by_register(clobbering);
    WHEN("disguised") BUSY disguised(1000000, (char *)decoy + 12, 0);
    char *top = (char *)malloc(1 << 16) + (1 << 16);
    WHEN("zero") enter_fiber(top, own_start, 0);
    WHEN("function") enter_fiber(top, own_start, decoy);
    WHEN("trampoline") enter_fiber(top, own_start, (void *)1);
    WHEN("gmp") multiplying();
    WHEN("boost") {
        void *fiber = make_fcontext(top, 1 << 16, fiber_start);
        BUSY fiber = jump_fcontext(fiber, 0).from;
    }
    return 0;
}
