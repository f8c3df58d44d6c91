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
    def __init__(self, send: Callable[[api.CommitRequest], api.CommitResponse]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._waiting: list[_Part] = []
        self._calls = 0

    def commit(self, request: api.CommitRequest) -> api.CommitResponse:
        """Not for the main thread, whose call a signal could end at any point."""
        part = _Part(request)
        with self._lock:
            at_once = part.leads = self._calls < _CALLS_AT_ONCE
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
            others, self._waiting = self._waiting[:_MOST_PARTS], self._waiting[_MOST_PARTS:]
        if not others:
            first.answer = self._send(first.request)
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
            for part in others:
                part.woken.release()

    def _hand_on(self) -> None:
        with self._lock:
            if self._waiting:
                successor = self._waiting.pop(0)
                successor.leads = True
                successor.woken.release()
            else:
                self._calls -= 1
