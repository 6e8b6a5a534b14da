// naps SECONDS: as much work in `steady` as in `bursts`, which sleeps between short stretches.
#include "work.h"

FRAME void steady(long rounds) { spin(rounds); }

FRAME void bursts(long rounds) {
    struct timespec pause = {0, 5000000};
    for (int burst = 0; burst < 10; burst++) {
        call_kernel(SYS_nanosleep, (long)&pause, 0, 0);
        spin(rounds / 10);
    }
}

int main(int argc, char **argv) {
    unsigned long state = 1;
    while (cpu_seconds() < atof(argv[1])) {
        long rounds = 10000000 * jitter(&state);
        steady(rounds);
        bursts(rounds);
    }
}
