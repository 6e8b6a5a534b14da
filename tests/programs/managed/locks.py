"""Two threads wait for the GIL, which a third holds for 50 ms at a time. A fourth never runs again."""
import ctypes
import sys
import threading
import time

# A function that is called through PyDLL keeps the GIL.
libc = ctypes.PyDLL(None)
# A waiter then times out once, long before the release. On a paused virtual CPU, two timers that are close fire together.
sys.setswitchinterval(0.033)


def hold_for_long():
    libc.usleep(50_000)
    time.sleep(0.15)


def work():
    while True:
        time.sleep(0.002)


def stay_idle():
    threading.Event().wait()


for target in work, work, stay_idle:
    threading.Thread(target=target).start()
print("ready", flush=True)
while True:
    hold_for_long()
