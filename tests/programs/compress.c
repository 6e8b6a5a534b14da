// compress FILE ROUNDS: compresses a file with zstd's library, and prints the size that it gets.
#include <stdio.h>
#include <stdlib.h>
#include <zstd.h>

#define MAX_BYTES (64 << 20)

static char plain[MAX_BYTES], packed[2 * MAX_BYTES];

int main(int argc, char **argv) {
    size_t length = fread(plain, 1, MAX_BYTES, fopen(argv[1], "r")), size = 0;
    for (int rounds = atoi(argv[2]); rounds > 0; rounds--) size = ZSTD_compress(packed, sizeof packed, plain, length, 12);
    printf("%zu\n", size);
}
