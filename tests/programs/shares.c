// shares SECONDS: four functions that take 45, 25, 20 and 10% of the time.
#include "work.h"

FRAME void parse(double round) { burn(0.45 * round); }
FRAME void query(double round) { burn(0.25 * round); }
FRAME void render(double round) { burn(0.20 * round); }
FRAME void flush(double round) { burn(0.10 * round); }

FRAME void request(double round) {
    parse(round);
    query(round);
}

FRAME void respond(double round) {
    render(round);
    flush(round);
}

int main(int argc, char **argv) {
    unsigned long state = 1;
    ready();
    while (cpu_seconds() < atof(argv[1])) {
        double round = 0.2 * jitter(&state);
        request(round);
        respond(round);
    }
}
