// wide: sleeps once in each of more pages of code than the kernel has room for tables, twice over.
#include "work.h"

#define PAGES 8600
#define PAGE_BYTES 16384
#define TEXT(number) #number
#define NUMBER(number) TEXT(number)

// The frame sizes differ from page to page, so another page's table would break the stack.
__asm__(".text; .balign " NUMBER(PAGE_BYTES) "; .type pages, %function; pages: .set size, 0;"
        ".rept " NUMBER(PAGES) "; .set size, (size + 16) % 2000; .cfi_startproc;"
#if defined(__x86_64__)
        "sub $(size + 8), %rsp; .cfi_def_cfa_offset size + 16; call nap; add $(size + 8), %rsp;"
#else
        "sub sp, sp, size + 16; .cfi_def_cfa_offset size + 16; str x30, [sp, size];"
        ".cfi_offset x30, -16; bl nap; ldr x30, [sp, size]; add sp, sp, size + 16;"
#endif
        "ret; .cfi_endproc; .balign " NUMBER(PAGE_BYTES) ", 0; .endr; .size pages, . - pages");

extern const char pages[];

FRAME void nap(void) {
    call_kernel(SYS_nanosleep, (long)&(struct timespec){0, 100000}, 0, 0);
}

int main(void) {
    for (long call = 0; call < 2 * PAGES; call++) {
        ((void (*)(void))(pages + call % PAGES * PAGE_BYTES))();
    }
}
