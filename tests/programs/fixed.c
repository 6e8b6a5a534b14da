// fixed ROUNDS: the same instructions on every run, three quarters of them in `large`.
// On arm64 its return addresses are signed, where the CPU can sign.
#include "work.h"

#if defined(__aarch64__)
#define SIGNED __attribute__((target("branch-protection=pac-ret+leaf")))
#else
#define SIGNED
#endif

FRAME SIGNED void large(long rounds) { spin(3 * rounds); }
FRAME SIGNED void small(long rounds) { spin(rounds); }

FRAME SIGNED void both(long rounds) {
    large(rounds);
    small(rounds);
}

SIGNED int main(int argc, char **argv) { both(atol(argv[1])); }
