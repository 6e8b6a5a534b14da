// branches: sleeps once under each of 32,768 distinct stacks.
#include "work.h"

FRAME void left(int depth, int path);
FRAME void right(int depth, int path);

#define BRANCH(name)                                                                               \
    FRAME void name(int depth, int path) {                                                         \
        if (depth == 0) {                                                                          \
            call_kernel(SYS_nanosleep, (long)&(struct timespec){0, 20000}, 0, 0);                  \
        } else {                                                                                   \
            (path & 1 ? left : right)(depth - 1, path / 2);                                        \
        }                                                                                          \
    }

BRANCH(left)
BRANCH(right)

int main(void) {
    for (int path = 0; path < 1 << 15; path++) left(15, path);
}
