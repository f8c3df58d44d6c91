"""Answers that come in pages, each of which a client compares between replicas."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

from google.protobuf.message import Message

from fednode.errors import CutOff, FednodeError
from fednode.replication.answers import failure_of
from fednode.replication.execution.store import ReplicaStore, View
from fednode.v1 import replica_pb2 as wire

_ANSWER_BYTES = 2**20
# Each has a connection to the store, and its file descriptors.
_MOST_OPEN = 128
_IDLE_SECONDS = 120.0


@dataclass
class _Reading:
    # The public key of the token that began it.
    holder: str
    pages: Iterator[Message]
    # None for a replica's own word, which is read as a single peer's is.
    view: View | None
    # How many the store had had by then. What it has read ahead may hold an erased value.
    scrubs: int
    used: float = field(default_factory=time.monotonic)

    def end(self) -> None:
        if self.view is not None:
            self.view.end()


class Reads:
    def __init__(self, store: ReplicaStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._open: dict[bytes, _Reading] = {}

    def begin(self, holder: str, pages: Iterator[Message], view: View | None) -> wire.Answer:
        """It takes over the view."""
        return self._some(_Reading(holder, pages, view, self._store.scrubs))

    def more(self, holder: str, cursor: bytes) -> wire.Answer:
        with self._lock:
            if cursor not in self._open or self._open[cursor].holder != holder:
                raise CutOff("the rest of this answer was not asked for in time")
            reading = self._open.pop(cursor)
        return self._some(reading)

    def end_idle(self) -> None:
        oldest = time.monotonic() - _IDLE_SECONDS
        with self._lock:
            idle = [self._open.pop(at) for at, one in [*self._open.items()] if one.used < oldest]
        for reading in idle:
            reading.end()

    def _some(self, reading: _Reading) -> wire.Answer:
        answer, size, view = wire.Answer(), 0, reading.view
        try:
            if reading.scrubs != self._store.scrubs:
                raise CutOff("an erasure ended this answer before its last page")
            with self._store.through(view) if view else nullcontext():
                for page in reading.pages:
                    answer.pages.append(page.SerializeToString(deterministic=True))
                    if (size := size + len(answer.pages[-1])) >= _ANSWER_BYTES:
                        answer.height = view.height if view else 0
                        answer.cursor = self._keep(reading)
                        break
        except FednodeError as error:
            answer.failure.CopyFrom(failure_of(error))
        finally:
            if not answer.cursor:
                reading.end()
        return answer

    def _keep(self, reading: _Reading) -> bytes:
        """The longest idle gives way, or a liar that replayed one read would block all others."""
        with self._lock:
            reading.used = time.monotonic()
            self._open[cursor := os.urandom(16)] = reading
            surplus = [self._open.pop(at) for at in [*self._open][:-_MOST_OPEN]]
        for one in surplus:
            one.end()
        return cursor
