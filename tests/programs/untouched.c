// untouched: is busy for a moment under a frame whose middle pages are never touched.
#include "work.h"

FRAME void brief(volatile char *unused) { burn(0.004); }

int main(void) {
    volatile char buffer[100 << 10];
    brief(buffer);
}
