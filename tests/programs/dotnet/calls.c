// A library whose function `visit` works for a while, and then calls the function that it is given.
__attribute__((noinline)) static long burn(void) {
    volatile long sum = 0;
    for (int round = 0; round < 100000; round++) sum = sum * 31 + round;
    return sum;
}

long visit(long (*callback)(long)) { return callback(burn()) + 1; }
