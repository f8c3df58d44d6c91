"""Hands each packet's result to the call that waits for it, or that comes a moment too late."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fednode.replication.execution.store import View
from fednode.v1 import replica_pb2 as wire

_KEPT_BYTES = 64 * 2**20
_BYTES_AN_ENTRY = 1024


@dataclass
class Awaited:
    ready: threading.Event = field(default_factory=threading.Event)
    answer: wire.Answer | None = None
    # For a read: the state just after its block. Whoever takes it must end it.
    view: View | None = None


class Results:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._awaited: dict[bytes, list[Awaited]] = {}
        self._kept: dict[bytes, wire.Answer] = {}
        self._kept_bytes = 0

    @contextmanager
    def awaiting(self, id: bytes) -> Iterator[Awaited]:
        awaited = Awaited()
        with self._lock:
            if (answer := self._kept.get(id)) is not None:
                awaited.answer = answer
                awaited.ready.set()
            self._awaited.setdefault(id, []).append(awaited)
        try:
            yield awaited
        finally:
            with self._lock:
                self._awaited[id] = [one for one in self._awaited[id] if one is not awaited]
                if not self._awaited[id]:
                    del self._awaited[id]
            if awaited.view is not None:
                awaited.view.end()

    def give(self, id: bytes, answer: wire.Answer, *, keeps: bool) -> None:
        with self._lock:
            if keeps and id not in self._kept:
                self._kept[id] = answer
                self._kept_bytes += _weight(answer)
            for awaited in self._awaited.get(id, ()):
                awaited.answer = self._kept.get(id, answer)
                awaited.ready.set()
            while self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= _weight(self._kept.pop(next(iter(self._kept))))

    def give_views(self, id: bytes, new_view: Callable[[], View]) -> None:
        """One to each call, since a lying replica can send a client's packet too."""
        with self._lock:
            for awaited in self._awaited.get(id, ()):
                if not awaited.ready.is_set():
                    awaited.view = new_view()
                    awaited.ready.set()

    def forget(self) -> None:
        """At an erasure, since an answer may hold a value."""
        with self._lock:
            self._kept, self._kept_bytes = {}, 0

    def release(self) -> None:
        """Ends every wait, with no result."""
        with self._lock:
            for awaited in (one for each in self._awaited.values() for one in each):
                awaited.ready.set()


def _weight(answer: wire.Answer) -> int:
    return answer.ByteSize() + _BYTES_AN_ENTRY
