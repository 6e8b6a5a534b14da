// mix SECONDS FACTOR: `parse` takes a quarter of the time, and FACTOR times as long as that.
#include "work.h"

// Loops that are placed alike run alike.
#define ALIGNED __attribute__((aligned(64)))

FRAME ALIGNED void parse(long rounds) { spin(rounds); }
FRAME ALIGNED void query(long rounds) { spin(rounds); }
FRAME ALIGNED void render(long rounds) { spin(rounds); }
FRAME ALIGNED void flush(long rounds) { spin(rounds); }

int main(int argc, char **argv) {
    unsigned long state = getpid();
    for (double seconds = atof(argv[1]), factor = atof(argv[2]); cpu_seconds() < seconds;) {
        long rounds = 2000 * jitter(&state);
        parse(25 * rounds * factor);
        query(40 * rounds);
        render(20 * rounds);
        flush(15 * rounds);
    }
}
