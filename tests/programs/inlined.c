// inlined SECONDS: busy in `mix`, which is inlined in `hash`, which is inlined in `digest`.
#include "work.h"

INLINE unsigned long mix(unsigned long state) {
    for (volatile int round = 0; round < 100000; round++) state = state * 31 + 7; // line 5
    return state;
}

INLINE unsigned long hash(unsigned long state) { return mix(state) ^ 1; } // line 9

static FRAME unsigned long digest(unsigned long state) { return hash(state) + 2; } // line 11

int main(int argc, char **argv) {
    ready();
    for (unsigned long state = 0; cpu_seconds() < atof(argv[1]);) {
        state = digest(state);
    }
}
