// untouched: is busy for a moment under two large frames, whose middle pages are never touched.
#include "work.h"

FRAME void brief(volatile char *unused) { burn(0.004); }

FRAME void large(volatile char *unused) {
    volatile char buffer[40 << 10];
    brief(buffer);
}

int main(void) {
    volatile char buffer[600 << 10];
    large(buffer);
}
