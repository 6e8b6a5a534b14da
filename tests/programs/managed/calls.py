"""calls.py MODE: runs one kind of call without end. Tests find a line by the word in its comment."""

import os
import sys
import time
from collections.abc import Callable, Iterator

ROUNDS = 200_000


def spin(rounds: int = ROUNDS) -> int:
    for rounds in range(rounds): pass  # spin
    return rounds


class Shop:
    def report(self) -> None:
        while True:
            self.total()  # report

    @classmethod
    def total(cls) -> None:
        spin()  # total


class Branch(Shop):
    pass


def chain() -> None:
    Branch().report()  # chain


def some_rounds() -> int:
    """Work whose shares are measured has a random length, so that it cannot keep step with the sampling timer."""
    return ROUNDS // 2 + hash(str(time.monotonic_ns())) % ROUNDS


def lines() -> None:
    while True:
        rounds = some_rounds()
        for _ in range(rounds): pass  # light
        for _ in range(3 * rounds): pass  # heavy


def threads() -> None:
    import threading
    import zlib

    def locked() -> None:
        while True:
            spin()

    def unlocked(data: bytes) -> None:
        while True:
            zlib.compress(data)  # unlocked

    threading.Thread(target=unlocked, args=[os.urandom(1 << 22)]).start()
    threading.Thread(target=locked).start()


def tasks() -> None:
    import asyncio

    def numbers() -> "Iterator[int]":
        while True:
            yield spin()

    def relay() -> "Iterator[int]":
        yield from numbers()

    async def fetch(source: "Iterator[int]") -> None:
        next(source)
        await asyncio.sleep(0)

    async def serve() -> None:
        source = relay()
        while True:
            await fetch(source)

    asyncio.run(serve())


def callback() -> None:
    def key(item: int) -> int:
        return spin()  # key

    while True:
        sorted(range(100), key=key)  # callback


def descend(depth: int) -> None:
    while depth == 0:
        spin()
    descend(depth - 1)


def deep() -> None:
    descend(499)


def größe() -> None:
    while True:
        spin()


def 価格() -> None:
    größe()


def 𠮷() -> None:
    価格()


def names() -> None:
    𠮷()


def first(made: "Callable[[], None]") -> None:
    made()


def other(made: "Callable[[], None]") -> None:
    made()


def reuse() -> None:
    while True:
        for caller in first, other:
            scope = {"spin": spin}
            exec(f"def of_{caller.__name__}(): spin({some_rounds()})", scope)
            caller(scope.pop(f"of_{caller.__name__}"))


def templates() -> None:
    while True:
        for line, caller in enumerate([first, other]):
            caller(eval(compile("lambda: spin()", f"{caller.__name__}.py", "eval")))
            caller(eval(compile("\n" * line + "lambda: spin()", "same.py", "eval")))


def nap() -> None:
    while True:
        time.sleep(0.01)


def worker() -> None:
    time.sleep(0.5)
    if os.fork() == 0:
        while time.process_time() < 1:
            spin()
        os._exit(0)
    os.wait()


def brief() -> None:
    end = 3 * time.process_time()  # The interpreter's start is then a third, on any machine.
    while time.process_time() < end:
        spin()


print("ready", flush=True)
globals()[sys.argv[1]]()  # top
