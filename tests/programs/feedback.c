// feedback ROUNDS: prints a checksum. Nearly all its time is in `scramble`, and much of that in the inlined `blend`.
#include <stdio.h>
#include <stdlib.h>

#define APART __attribute__((noinline))

APART void never_called(unsigned long value) { printf("%lu is unlucky\n", value); }

static inline unsigned long blend(unsigned long value) {
    return value % 1000003 * 31 + (value >> 7); // blend
}

APART static unsigned long scramble(unsigned long value) {
    for (int round = 0; round < 1000; round++) {
        if (value == 13) never_called(value);
        value = blend(value) * 6364136223846793005UL + round; // call
    }
    return value;
}

int main(int argc, char **argv) {
    unsigned long value = 1;
    for (long rounds = atol(argv[1]); rounds > 0; rounds--) value = scramble(value);
    printf("%lu\n", value);
}
