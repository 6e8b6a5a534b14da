// release CHANGE ROUNDS: a fixed amount of work, as a release with this change would do it.
#include <string.h>

#include "work.h"

// Loops that are placed alike run alike.
#define ALIGNED __attribute__((aligned(64)))

FRAME ALIGNED void checksum(long rounds) { spin(rounds); }
FRAME ALIGNED void parse(long rounds) { spin(rounds); }
FRAME ALIGNED void flush(long rounds) { spin(rounds); }
FRAME ALIGNED void tiny(long rounds) { spin(rounds); }

FRAME ALIGNED void query(long rounds, long checked) {
    spin(rounds);
    checksum(checked);
}

FRAME ALIGNED void render(long rounds, long checked) {
    spin(rounds);
    if (checked) checksum(checked);
}

int main(int argc, char **argv) {
    double all = strcmp(argv[1], "slower") ? 1 : 1.31, wobble = strcmp(argv[1], "wobble") ? 1 : 1.6;
    // `render` takes over a part of the calls to `checksum`, so no function's self cost changes.
    long moved = strcmp(argv[1], "calls") ? 0 : 8;
    unsigned long state = 1;
    for (int round = 0; round < atoi(argv[2]); round++) {
        long unit = 2000 * all * jitter(&state);
        parse(25 * unit);
        query(20 * unit, (20 - moved) * unit);
        render(20 * unit, moved * unit);
        flush(14.4 * unit);
        tiny(0.6 * wobble * unit);
    }
}
