"""Waiting for the log to grow. A waiter holds a thread, and no session or lock."""

from __future__ import annotations

import threading
import time
from copy import copy

from fednode.errors import FednodeError
from fednode.rpc.long_waits import CHECK_CALLER, LONGEST_WAIT_SECONDS

_CHECK_SECONDS = 1.0
# A waiter that is let go reads the log at once, so a crowd of them would slow every commit.
_SECONDS_BETWEEN_WAITERS = 0.01


class Growth:
    def __init__(self, size: int) -> None:
        self._size = size
        self._changed = threading.Condition()
        self._next_turn = 0.0
        self._ended = threading.Event()
        self._why_ended: FednodeError | None = None

    def publish(self, size: int) -> None:
        """For the writer, once so many entries are durable."""
        with self._changed:
            if size > self._size:
                self._size = size
                self._changed.notify_all()

    def wait_past(self, size: int, seconds: float) -> None:
        """Returns once the log has more entries, or after `seconds`, of which it grants only 30.

        Raises if the peer stops, or if a served call's client or token is gone. A method that
        calls this must be among the waiters in fednode/rpc/lanes.py.
        """
        deadline = time.monotonic() + min(seconds, LONGEST_WAIT_SECONDS)
        has_grown = False
        while not has_grown and (left := deadline - time.monotonic()) > 0:
            with self._changed:
                has_grown = self._changed.wait_for(
                    lambda: self._size > size or self._ended.is_set(), min(left, _CHECK_SECONDS)
                )
            if has_grown:
                self._ended.wait(self._take_turn(deadline) - time.monotonic())
            if self._why_ended is not None:
                raise copy(self._why_ended)
            CHECK_CALLER.get()()

    def end(self, why: FednodeError) -> None:
        """Every wait raises this, now and from now on."""
        with self._changed:
            self._why_ended = why
            self._ended.set()
            self._changed.notify_all()

    def _take_turn(self, deadline: float) -> float:
        with self._changed:
            turn = max(self._next_turn, time.monotonic())
            if turn >= deadline:
                return deadline
            self._next_turn = turn + _SECONDS_BETWEEN_WAITERS
            return turn
