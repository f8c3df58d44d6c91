"""Bounds what one caller can take of the peer port, so that a flooding peer starves nobody."""

from __future__ import annotations

import threading
from collections.abc import Callable

from fednode.errors import Overloaded
from fednode.graph.times import SECOND

# Each rumour counts as a call. An honest peer makes a few calls a second.
CALLS_A_SECOND = 200
_BURST = 2 * CALLS_A_SECOND


class Allowance:
    """A token bucket for each caller."""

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
