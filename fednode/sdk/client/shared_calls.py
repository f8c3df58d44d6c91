"""Commits that threads make at the same time share one call, since a call costs more than a node.

Invariant: each thread gets what it would have got alone. A request is stored whole or not at all,
so after an error that may be one thread's own, each sends its part again by itself.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from copy import copy

from fednode.errors import (
    FednodeError,
)
from fednode.rpc.declarations import PASSING
from fednode.v1 import api_pb2 as api

# While the peer works on one call, the next is being filled.
_CALLS_AT_ONCE = 2
_MOST_PARTS = 256
MOST_PART_BYTES = 16 * 1024


class _Part:
    def __init__(self, request: api.CommitRequest) -> None:
        self.request = request
        self.woken = threading.Lock()
        self.woken.acquire()
        self.leads = False
        self.answer: api.CommitResponse | FednodeError | None = None


class SharedCalls:
    def __init__(
        self, send: Callable[[api.CommitRequest], api.CommitResponse], linger: float = 0.0
    ) -> None:
        """With `linger`, there is one call at a time, which first waits up to that many seconds
        for the threads that the last one answered. That pays where each call takes a block.
        """
        self._send = send
        self._linger = linger
        self._lock = threading.Condition(threading.Lock())
        self._waiting: list[_Part] = []
        self._calls = self._answered = 0
        self._most_calls = 1 if linger else _CALLS_AT_ONCE

    def commit(self, request: api.CommitRequest) -> api.CommitResponse:
        """Not for the main thread, whose call a signal could end at any point."""
        part = _Part(request)
        with self._lock:
            if self._answered:
                self._answered -= 1
                if not self._answered:
                    self._lock.notify()
            at_once = part.leads = self._calls < self._most_calls
            if at_once:
                self._calls += 1
            else:
                self._waiting.append(part)
        if not at_once:
            part.woken.acquire()
        if part.leads:
            try:
                self._lead(part)
            finally:
                self._hand_on()
        if isinstance(part.answer, FednodeError):
            raise part.answer
        return self._send(request) if part.answer is None else part.answer

    def _lead(self, first: _Part) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not self._answered, self._linger)
            self._answered = 0
            others, self._waiting = self._waiting[:_MOST_PARTS], self._waiting[_MOST_PARTS:]
        if not others:
            first.answer = self._send(first.request)
            self._expect(1)
            return
        parts, whole = [first, *others], api.CommitRequest()
        try:
            for part in parts:
                whole.MergeFrom(part.request)
            receipts, start = self._send(whole).receipts, 0
            for part in parts:
                end = start + len(part.request.proposals)
                part.answer, start = api.CommitResponse(receipts=receipts[start:end]), end
        except FednodeError as error:
            if isinstance(error, PASSING):
                for part in parts:
                    part.answer = copy(error)
        finally:
            self._expect(len(parts))
            for part in others:
                part.woken.release()

    def _expect(self, threads: int) -> None:
        if self._linger:
            with self._lock:
                self._answered = threads

    def _hand_on(self) -> None:
        with self._lock:
            if self._waiting:
                successor = self._waiting.pop(0)
                successor.leads = True
                successor.woken.release()
            else:
                self._calls -= 1
