"""Limits that keep one silent or flooding peer from starving the calls of the others."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fednode.errors import Overloaded
from fednode.graph.times import SECOND
from fednode.rpc.long_waits import MOST_WAITING

MOST_WAITING_ON_ONE = 128
# Each rumour counts as a call. An honest peer makes a few calls a second.
CALLS_A_SECOND = 200
_BURST = 2 * CALLS_A_SECOND


class WaitingRoom:
    """Bounds the calls that wait on other peers, so that a silent one cannot take all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: Counter[str] = Counter()

    @contextmanager
    def seat(self, owner: str) -> Iterator[None]:
        with self._lock:
            waiting = self._waiting
            if waiting[owner] >= MOST_WAITING_ON_ONE or waiting.total() >= MOST_WAITING:
                raise Overloaded(f"too many calls are waiting on other peers to ask {owner} now")
            waiting[owner] += 1
        try:
            yield
        finally:
            with self._lock:
                waiting[owner] -= 1


class RateLimit:
    """Bounds what one caller can take of the peer port, with a token bucket for each."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._buckets: dict[str, tuple[float, int]] = {}

    def spend(self, caller: str, cost: float) -> None:
        """A caller may run into debt, and then waits until that is paid off."""
        now = self._clock()
        with self._lock:
            tokens, then = self._buckets.get(caller, (_BURST, now))
            tokens = min(tokens + abs(now - then) * CALLS_A_SECOND / SECOND, _BURST)
            self._buckets[caller] = (tokens - cost if tokens > 0 else tokens, now)
        if tokens <= 0:
            raise Overloaded(f"{caller} is calling too often")
