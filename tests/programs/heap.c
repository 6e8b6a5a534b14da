// heap MODE: waits for a line, allocates, prints how many bytes it requested, and waits for another line.
//   leak   frees three bytes for each one that it keeps
//   forms  calls each allocating function ten times for 1,000 bytes, and keeps four of the blocks
//   busy   allocates and frees between short spins, for three seconds of CPU time
//   fork   does as `leak` in a child, once that has run for a while
//   fsync  calls fsync 300 times from one function and 100 times from another
#define _GNU_SOURCE
#include "work.h"
#include <malloc.h>
#include <string.h>
#include <sys/wait.h>

enum { BLOCK = 16384, ROUNDS = 2000 };

static long requested;
// The compiler may not remove an allocation whose result is stored here, nor know what `nothing` is.
static void *volatile kept, *volatile nothing;

FRAME void churn(long bytes) {
    free(kept = malloc(bytes));
    requested += bytes;
}

FRAME void leak(void) {
    kept = malloc(BLOCK);
    requested += BLOCK;
}

FRAME void leak_and_churn(void) {
    for (int round = 0; round < ROUNDS; round++) {
        for (int third = 0; third < 3; third++) churn(BLOCK);
        leak();
    }
}

FRAME void *by_malloc(void) { return malloc(1000); }
FRAME void *by_calloc(void) { return calloc(10, 100); }
FRAME void *by_realloc_of_nothing(void) { return realloc(nothing, 1000); }
FRAME void *first_block(void) { return malloc(100); }
FRAME void *by_realloc(void) { return realloc(first_block(), 1000); }
FRAME void *by_reallocarray(void) { return reallocarray(first_block(), 10, 100); }
FRAME void *by_memalign(void) { return memalign(256, 1000); }
FRAME void *by_aligned_alloc(void) { return aligned_alloc(8, 1000); }
FRAME void *by_valloc(void) { return valloc(1000); }
FRAME void *by_posix_memalign(void) {
    void *block;
    return posix_memalign(&block, 64, 1000) ? NULL : block;
}

FRAME void forms(void) {
    void *(*each[])(void) = {by_malloc,   by_calloc,        by_realloc_of_nothing, by_realloc,       by_reallocarray,
                             by_memalign, by_aligned_alloc, by_valloc,             by_posix_memalign};
    void *blocks[sizeof each / sizeof *each][10];
    for (unsigned form = 0; form < sizeof each / sizeof *each; form++)
        for (int call = 0; call < 10; call++) blocks[form][call] = each[form]();
    // No address is used again, so only a free that is seen can release a block.
    for (unsigned form = 0; form < sizeof each / sizeof *each; form++)
        for (int call = 4; call < 10; call++) free(blocks[form][call]);
    // A realloc that fails leaves its block as it was.
    kept = realloc(blocks[0][0], 1L << 60);
}

FRAME void allocate_once(void) {
    churn(1000);
}

FRAME void spin_for(long rounds) {
    spin(rounds);
}

FRAME void spin_once(void) {
    spin_for(1000);
}

// The least of several measurements is the one that nothing disturbed.
FRAME double seconds_of(void (*work)(void)) {
    double least = 1;
    for (int batch = 0; batch < 5; batch++) {
        double start = cpu_seconds();
        for (int call = 0; call < 50; call++) work();
        double seconds = (cpu_seconds() - start) / 50;
        if (seconds < least) least = seconds;
    }
    return least;
}

// Machines differ tenfold in the cost of a trap. Each spin therefore lasts half as long as an allocation and its `free`
// take with their probes, which gives the probes two thirds of the time on any machine.
FRAME void busy(void) {
    long rounds = 500 * seconds_of(allocate_once) / seconds_of(spin_once);
    for (double end = cpu_seconds() + 3; cpu_seconds() < end;) {
        for (int round = 0; round < 100; round++) {
            allocate_once();
            spin_for(rounds);
        }
    }
}

FRAME void save_often(void) {
    for (int call = 0; call < 300; call++) fsync(1);
}

FRAME void save_seldom(void) {
    for (int call = 0; call < 100; call++) fsync(1);
}

int main(int argc, char **argv) {
    char line[24];
    ready();
    if (read(0, line, 1) < 0) return 1;
    if (!strcmp(argv[1], "fork")) {
        if (fork()) return wait(NULL) < 0;
        burn(1);
    }
    if (!strcmp(argv[1], "leak") || !strcmp(argv[1], "fork")) leak_and_churn();
    if (!strcmp(argv[1], "forms")) forms();
    if (!strcmp(argv[1], "busy")) busy();
    if (!strcmp(argv[1], "fsync")) save_often(), save_seldom();
    return write(1, line, sprintf(line, "%ld\n", requested)) < 0 || read(0, line, 1) < 0;
}
