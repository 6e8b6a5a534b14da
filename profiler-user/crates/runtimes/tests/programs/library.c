// A library with a thread-local variable that is not the first in its block.
__thread char before[24] = {1};
__thread long variable = 2;
// This makes the block too large for the room that glibc keeps for libraries that are loaded later.
__thread char padding[PADDING];

void *address_of_variable(void) { return &variable; }
