// Spins in a comparison that libc's qsort calls, under a frame of variable size and an inlined call.
#include <alloca.h>
#include <stdlib.h>
#include <unistd.h>

__attribute__((noipa)) void spin(void) {
    for (;;) {}
}

__attribute__((noipa)) int compare(const void *left, const void *right) {
    spin();
    return *(const int *)left - *(const int *)right;
}

static inline __attribute__((always_inline)) void sort_inlined(int *numbers, int count) {
    qsort(numbers, count, sizeof *numbers, compare);
}

__attribute__((noipa)) void sort_on_stack(int count) {
    int *numbers = alloca(count * sizeof *numbers);
    for (int index = 0; index < count; index++) numbers[index] = count - index;
    sort_inlined(numbers, count);
}

int main(void) {
    write(STDOUT_FILENO, "ready\n", 6);
    sort_on_stack(2);
}
