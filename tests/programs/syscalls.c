// syscalls SECONDS: half of the time in its own code, and half in long system calls.
#include "work.h"

static char buffer[1 << 17];

FRAME void compute(double seconds) { burn(seconds); }

FRAME void ask_kernel(double seconds) {
    for (double end = cpu_seconds() + seconds; cpu_seconds() < end;) {
        call_kernel(SYS_getrandom, (long)buffer, sizeof buffer, 4 /* GRND_INSECURE */);
    }
}

int main(int argc, char **argv) {
    unsigned long state = 1;
    ready();
    while (cpu_seconds() < atof(argv[1])) {
        double start = cpu_seconds();
        ask_kernel(0.05 * jitter(&state));
        compute(cpu_seconds() - start);
    }
}
