"""busy.py SECONDS: caller spends its time in hot."""

import sys
import time


def hot(x: int) -> int:
    for _ in range(20000):
        x = (x * 31 + (x >> 3)) & 0xFFFF
    return x


def caller() -> int:
    return hot(1) + 1


print("ready", flush=True)
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    caller()
