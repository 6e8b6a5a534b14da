// hot SECONDS: one busy function. Each build gives it a name of its own with -DHOT=name.
#include "work.h"

FRAME void HOT(double seconds) { burn(seconds); }

int main(int argc, char **argv) {
    ready();
    HOT(atof(argv[1]));
}
