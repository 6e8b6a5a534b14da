// service SECONDS: like a server, with thousands of distinct stacks and some system calls.
#include "work.h"

typedef void (*Layer)(int depth, unsigned long path);
extern const Layer layers[4];

// The low bits of `path` choose each of the first six calls, which makes 4,096 stacks.
#define LAYER(name)                                                                                \
    FRAME void name(int depth, unsigned long path) {                                               \
        if (depth == 0) {                                                                          \
            spin(5000);                                                                            \
            call_kernel(SYS_getppid, 0, 0, 0);                                                     \
        } else {                                                                                   \
            layers[depth > 18 ? path % 4 : depth % 4](depth - 1, path / 4);                        \
        }                                                                                          \
    }

LAYER(route)
LAYER(authorize)
LAYER(fetch)
LAYER(encode)

const Layer layers[4] = {route, authorize, fetch, encode};

int main(int argc, char **argv) {
    unsigned long state = 1;
    ready();
    while (cpu_seconds() < atof(argv[1])) {
        for (int request = 0; request < 100; request++) {
            route(24, jitter(&state) * (1 << 20));
        }
    }
}
