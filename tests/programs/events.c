// events: 20,000 page faults in `touch`, then 1,000 sleeps in `nap`.
#include "work.h"
#include <sys/mman.h>

FRAME void touch(volatile char *pages, long size) {
    for (volatile long page = 0; page < 20000; page++) {
        pages[page * size] = 1;
    }
}

FRAME void nap(void) {
    struct timespec pause = {0, 200000};
    for (int round = 0; round < 1000; round++) {
        call_kernel(SYS_nanosleep, (long)&pause, 0, 0);
    }
}

int main(void) {
    long size = getpagesize();
    char *pages = mmap(0, 20000 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(pages, 20000 * size, MADV_NOHUGEPAGE);
    touch(pages, size);
    nap();
}
