// Busy work whose cost is known by construction.
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Neither inlined, cloned, nor merged with a function that has the same code.
#define FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))
#define INLINE static inline __attribute__((always_inline))

// A system call from the function that asks for it, with no libc frame in between.
INLINE long call_kernel(long number, long first, long second, long third) {
#if defined(__x86_64__)
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third) : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = first;
    register long x1 __asm__("x1") = second, x2 __asm__("x2") = third;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
#endif
}

// The CPU time of this thread, so that a busy machine changes nothing.
INLINE double cpu_seconds(void) {
    struct timespec now;
    call_kernel(SYS_clock_gettime, CLOCK_THREAD_CPUTIME_ID, (long)&now, 0);
    return now.tv_sec + now.tv_nsec / 1e9;
}

// The counter is on the stack, which makes even a leaf set up its frame.
INLINE void spin(long rounds) {
    for (volatile long round = 0; round < rounds; round++) {
    }
}

INLINE void burn(double seconds) {
    for (double end = cpu_seconds() + seconds; cpu_seconds() < end;) {
        spin(100000);
    }
}

// Between 0.5 and 1.5, so that no loop falls into step with the sampler.
INLINE double jitter(unsigned long *state) {
    *state = *state * 6364136223846793005UL + 1442695040888963407UL;
    return 0.5 + (*state >> 40) / (double)(1 << 24);
}

// Tells the test that set-up is over.
INLINE void ready(void) {
    call_kernel(SYS_write, 1, (long)"ready\n", 6);
}
