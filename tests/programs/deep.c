// deep SECONDS DEPTH: busy in `bottom`, under DEPTH frames of `descend`.
#include "work.h"

FRAME void bottom(double seconds) { burn(seconds); }

FRAME void descend(int depth, double seconds) {
    depth > 1 ? descend(depth - 1, seconds) : bottom(seconds);
}

int main(int argc, char **argv) {
    ready();
    descend(atoi(argv[2]), atof(argv[1]));
}
