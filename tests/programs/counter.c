// counter SECONDS: `count` spends its time on one locked instruction, in a loop that is inlined.
#include "work.h"

long total;

FRAME void rest(void) {}

INLINE void bump(void) {
    __atomic_fetch_add(&total, 1, __ATOMIC_SEQ_CST);
}

FRAME void count(void (*callback)(void)) {
    for (int round = 0; round < 100000; round++) {
        bump();
    }
#ifdef INDIRECT
    callback();
#else
    rest();
#endif
}

int main(int argc, char **argv) {
    while (cpu_seconds() < atof(argv[1])) {
        count(rest);
    }
}
