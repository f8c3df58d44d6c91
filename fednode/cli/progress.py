"""Progress for long work. It shows only on a terminal, and only once the work has proved long."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 0.7
_FRAMES = "|/-\\"


class Progress:
    """Whoever does the work may say how far it has got."""

    detail = ""


@contextmanager
def progress(what: str) -> Iterator[Progress]:
    state, done = Progress(), threading.Event()

    def draw() -> None:
        started, frame = time.monotonic(), 0
        if done.wait(_QUIET_SECONDS):
            return
        while True:
            seconds = time.monotonic() - started
            line = f"{_FRAMES[frame % len(_FRAMES)]} {what} {state.detail} ({seconds:.0f} s)"
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            frame += 1
            if done.wait(0.15):
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
                return

    painter = threading.Thread(target=draw, daemon=True)
    if sys.stderr.isatty():
        painter.start()
    try:
        yield state
    finally:
        done.set()
        if painter.is_alive():
            painter.join()
