"""Bounds the calls that wait on other peers, so that a silent one cannot take every thread."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from fednode.errors import Overloaded

MOST_WAITING = 192
MOST_WAITING_ON_ONE = 128


class WaitingRoom:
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
