"""Two threads wait for the GIL, which a third holds for about 50 ms at a time. A fourth never runs again."""
import ctypes
import sys
import threading
import time

# A function that is called through PyDLL keeps the GIL.
libc = ctypes.PyDLL(None)
# The argument, if there is one, is the seconds after which a waiter times out.
if len(sys.argv) > 1:
    sys.setswitchinterval(float(sys.argv[1]))


def hold_for_long():
    # By default the waiters time out every 5 ms, and this ends about halfway between two of their timeouts.
    libc.usleep(49_000)
    time.sleep(0.03)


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
