// A library with one busy function, named by -DHOT=name and exported as `run`.
#include "work.h"

FRAME void HOT(double seconds) { burn(seconds); }
FRAME void run(double seconds) { HOT(seconds); }
