// frames NAME SECONDS: stacks that are hard to walk. Built without frame pointers.
#include "work.h"
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucontext.h>

static double seconds;
#define BUSY while (cpu_seconds() < seconds)

FRAME int compare(const void *a, const void *b) { return *(int *)a - *(int *)b; }

FRAME void inner(void) {
    int numbers[2000];
    for (int at = 0; at < 2000; at++) numbers[at] = at * 7919 % 2003;
    qsort(numbers, 2000, sizeof(int), compare);
}

FRAME void outer(void) { BUSY inner(); }

// So short that most samples are in a prologue, an epilogue or a leaf with no frame.
// The division gives the leaf its share of them on every CPU.
FRAME long leaf(long value) { return (value + 9) / (value | 1); }
FRAME long brief(long a, long b, long c) { return leaf(a) * b + leaf(b) * c + a; }

FRAME void edges(void) {
    BUSY for (long round = 0; round < 100000; round++) brief(round, 2, 3);
}

// The calls get half of the time each, because an emulator changes what they cost.
FRAME void library_calls(void) {
    struct timespec now;
    while (cpu_seconds() < seconds / 2) for (int round = 0; round < 2000; round++) getppid();
    BUSY for (int round = 0; round < 2000; round++) clock_gettime(CLOCK_MONOTONIC, &now), fileno_unlocked(stdin);
}

FRAME void work(void) { BUSY spin(100000); }
FRAME void handler(int number) { work(); }
FRAME void interrupted(void) { raise(SIGUSR1); }

FRAME void with_signal(int flags) {
    sigaltstack(&(stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16}, 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, 0);
    interrupted();
}

FRAME void keep(volatile char *bytes) { *bytes = 1; }

// Alignment, a variable size and arguments on the stack together make the hardest frame.
FRAME void realigned(int size, long b, long c, long d, long e, long f, long g, long h, long last) {
    char aligned[256] __attribute__((aligned(128)));
    keep(alloca(size));
    aligned[0] = last;
    keep(aligned);
}

FRAME void realigning(void) {
    BUSY for (int round = 0; round < 100000; round++) realigned(round % 99 + 1, 2, 3, 4, 5, 6, 7, 8, 9);
}

FRAME void large(void) {
    char bytes[20000];
    memset(bytes, 1, sizeof bytes);
    keep(bytes);
    work();
}

FRAME void *thread(void *unused) {
    work();
    return unused;
}

// Spins in code that has no table, with a frame pointer that leads to a made-up frame.
FRAME void decoy(void) { leaf(1); }

INLINE void spoil_frame_pointer(int returns) {
#if defined(__x86_64__)
    // push %rbp; mov %rsi, %rbp; 1: dec %rdi; jnz 1b; pop %rbp; and then ret, or pop %rax; jmp *%rax
    unsigned char code[] = {0x55, 0x48, 0x89, 0xf5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, returns ? 0xc3 : 0x58, 0xff, 0xe0};
#else
    // stp x29, x30, [sp, #-16]!; mov x29, x1; 1: subs x0, x0, #1; b.ne 1b; ldp x29, x30, [sp], #16; and then ret, or br x30
    unsigned code[] = {0xa9bf7bfd, 0xaa0103fd, 0xf1000400, 0x54ffffe1, 0xa8c17bfd, returns ? 0xd65f03c0 : 0xd61f03c0};
#endif
    char *page = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    volatile long made_up[8] = {0, (long)decoy + 2};
    // Each copy is written when the last has run for a while, with no event to tell of it.
    for (char *copy = page; cpu_seconds() < seconds; copy += 256) {
        memcpy(copy, code, sizeof code);
        __builtin___clear_cache(copy, copy + sizeof code);
        for (double end = cpu_seconds() + seconds / 3; cpu_seconds() < end && cpu_seconds() < seconds;)
            ((void (*)(long, volatile long *))copy)(1000000, made_up);
    }
}

// Code that never returns is not taken as a function, and is left to its frame pointer.
FRAME void misled(void) { spoil_frame_pointer(0); }
FRAME void generating(void) { spoil_frame_pointer(1); }

// The compiler moves the call of a cold function out of its caller, to the start of the program's code.
FRAME __attribute__((cold)) void seldom(void) { work(); }
FRAME long branching(long value) {
    long first = leaf(value);
    if (first) seldom();
    return leaf(first) + value;
}

#ifdef __GLIBC__
static ucontext_t scheduler, fiber;

FRAME void fiber_start(void) {
    for (;;) work(), swapcontext(&fiber, &scheduler);
}

FRAME void scheduling(void) {
    getcontext(&fiber);
    fiber.uc_stack.ss_sp = malloc(fiber.uc_stack.ss_size = 1 << 16);
    makecontext(&fiber, fiber_start, 0);
    BUSY swapcontext(&scheduler, &fiber);
}
#endif

int main(int argc, char **argv) {
    pthread_t other;
    seconds = atof(argv[2]);
#define WHEN(name) if (!strcmp(argv[1], name))
    WHEN("sort") outer();
    WHEN("edges") edges();
    WHEN("library") library_calls();
    WHEN("signal") with_signal(0);
    WHEN("alternate") with_signal(SA_ONSTACK);
    WHEN("realigned") realigning();
    WHEN("large") large();
    WHEN("misled") misled();
    WHEN("cold") branching(1);
    WHEN("generated") generating();
#ifdef __GLIBC__
    WHEN("fiber") scheduling();
#endif
    WHEN("forked") fork() ? wait(0) : (outer(), 0);
    WHEN("thread") pthread_create(&other, 0, thread, 0), pthread_join(other, 0);
    return 0;
}
