"""A service for the manual's commands: it computes, keeps memory, waits for a lock and calls fsync. One thread hangs."""

import os
import tempfile
import threading
import time

kept: list[bytes] = []
lock = threading.Lock()


def parse() -> int:
    total = 0
    for number in range(50000):
        total += number * number
    return total


def flush() -> None:
    with tempfile.TemporaryFile() as file:
        while True:
            with lock:
                os.fsync(file.fileno())
            time.sleep(0.02)


threading.Thread(target=flush, daemon=True).start()
threading.Thread(target=threading.Event().wait, daemon=True).start()
print("ready", flush=True)
while True:
    with lock:
        parse()
        kept[:] = [*kept[-100:], os.urandom(300_000)]
    time.sleep(0.001)
