"""Sleeps in a method. The native `sorted` calls back into the script, so the evaluator runs again."""

import time


class Worker:
    def rest(self, seconds: int) -> None:
        time.sleep(seconds)


def callback(seconds: int) -> int:
    Worker().rest(seconds)
    return seconds


def serve() -> None:
    sorted([3600], key=callback)


print("ready", flush=True)
serve()
