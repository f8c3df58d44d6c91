"""Waiting for the log to grow. A waiter holds a thread, and no session or lock.

A waiter that is let go reads the log at once, which slows commits. So a commit wakes only those
who watch its lineages, and they go at a bounded pace.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from copy import copy

from fednode.errors import FednodeError
from fednode.rpc.long_waits import CHECK_CALLER, LONGEST_WAIT_SECONDS

_CHECK_SECONDS = 3.0
_SECONDS_BETWEEN_WAITERS = 0.02
# So that a follower of a busy log reads many nodes at a time.
_SHORTEST_WAIT_SECONDS = 0.1


class Growth:
    def __init__(self, size: int) -> None:
        self._lock = threading.Lock()
        self._size = size
        # By lineage, those who have had no news yet. The empty one is for the whole log.
        self._watching: dict[str, set[threading.Event]] = {}
        self._next_turn = 0.0
        self._ended = threading.Event()
        self._why_ended: FednodeError | None = None

    @property
    def size(self) -> int:
        return self._size

    def publish(self, size: int, runs: Iterable[str]) -> None:
        """For the writer, once so many entries are durable, the newest of them in these runs."""
        with self._lock:
            if size > self._size:
                self._size = size
                self._wake("")
                for run in runs if self._watching else ():
                    place = run
                    while place:
                        self._wake(place)
                        place = place.rpartition("/")[0]

    def wait(
        self, lineage: str, seconds: float, has_news: Callable[[int], bool]
    ) -> tuple[int, bool]:
        """Gives the log's size, and whether it may have gained a node under the lineage.

        `has_news` tells that for the size that the log has as the wait begins. It raises if the
        peer stops, or if a served call's client or token is gone. A method that calls this must be
        among the waiters in fednode/rpc/lanes.py.
        """
        news = threading.Event()
        with self._lock:
            self._watching.setdefault(lineage, set()).add(news)
            size = self._size
        try:
            if self._ended.is_set() or has_news(size):
                news.set()
            self._wait_for(news, min(seconds, LONGEST_WAIT_SECONDS))
            with self._lock:
                return self._size, news.is_set()
        finally:
            with self._lock:
                self._watching.get(lineage, set()).discard(news)
                if not self._watching.get(lineage):
                    self._watching.pop(lineage, None)

    def end(self, why: FednodeError) -> None:
        """Every wait raises this, now and from now on."""
        with self._lock:
            self._why_ended = why
            self._ended.set()
            for lineage in list(self._watching):
                self._wake(lineage)

    def _wake(self, lineage: str) -> None:
        for news in self._watching.pop(lineage, ()):
            news.set()

    def _wait_for(self, news: threading.Event, seconds: float) -> None:
        began = time.monotonic()
        deadline = began + seconds
        while not news.wait(min(deadline - time.monotonic(), _CHECK_SECONDS)):
            if time.monotonic() >= deadline:
                break
            CHECK_CALLER.get()()
        self._ended.wait(min(began + _SHORTEST_WAIT_SECONDS, deadline) - time.monotonic())
        self._ended.wait(self._take_turn(deadline) - time.monotonic())
        if self._why_ended is not None:
            raise copy(self._why_ended)
        CHECK_CALLER.get()()

    def _take_turn(self, deadline: float) -> float:
        with self._lock:
            turn = max(self._next_turn, time.monotonic())
            if turn >= deadline:
                return deadline
            self._next_turn = turn + _SECONDS_BETWEEN_WAITERS
            return turn
