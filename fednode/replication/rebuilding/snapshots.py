"""The snapshots that this replica holds open for others, each as of the block that asked for it."""

from __future__ import annotations

import hashlib
import logging
import threading
import time
from collections.abc import Generator
from contextlib import closing
from functools import partial

from fednode.errors import CutOff, FednodeError, NotFound
from fednode.graph.times import SECOND
from fednode.replication.execution.blocks import BlockResult
from fednode.replication.execution.store import ReplicaStore, View
from fednode.replication.rebuilding.state import chunks_of
from fednode.store.transaction import Transaction
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import replica_pb2 as wire

# A replica's own packet. Its request is a random name for the snapshot.
SNAPSHOT = "Snapshot"
NAME_BYTES = 16

# Between two snapshots for one replica, since each costs a reading of the whole store.
_REST, _REST_A_NODE = 2 * SECOND, SECOND // 5000
# An open view makes the store's write-ahead log grow.
_IDLE_SECONDS = 60.0
_LEAST_BYTES_A_SECOND = 2**17
# It may grow by so many bytes, or by so many times the database if that is more.
_MOST_GROWTH_BYTES, _MOST_GROWTH_TIMES = 2**30, 8
_log = logging.getLogger(__name__)


class _Snapshot:
    """It is read twice: for its digest, and for whoever then fetches it. No file holds it."""

    def __init__(self, name: bytes, store: ReplicaStore, view: View) -> None:
        self.name, self.view, self._store = name, view, store
        self.attested = wire.DescribeSnapshotResponse()
        self.used = time.monotonic()
        self._ends = float("inf")
        self._sent, self._last = 0, b""
        self._to_digest, self._to_send = self._reading(), self._reading()
        threading.Thread(target=self._digest, name="fednode-snapshot", daemon=True).start()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > min(self.used + _IDLE_SECONDS, self._ends)

    def chunk_at(self, offset: int) -> bytes:
        """The next, or the last again."""
        with self._store.through(self.view):
            if offset == self._sent:
                self._last = next(self._to_send, b"")
                self._sent += len(self._last)
            elif offset != self._sent - len(self._last):
                raise CutOff("a snapshot is sent once, from its start to its end")
            return self._last

    def _reading(self) -> Generator[bytes]:
        return self.view.until_ended(closing(chunks_of(self.view.tables)))

    def _digest(self) -> None:
        digest, size = hashlib.sha256(), 0
        try:
            while chunk := self._next_to_digest():
                digest.update(chunk)
                size += len(chunk)
        except FednodeError as error:
            if not self.view.is_ended:
                _log.error("this replica cannot give a snapshot: %s", error)
            self.view.end()
            return
        self._ends = time.monotonic() + _IDLE_SECONDS + size / _LEAST_BYTES_A_SECOND
        self.attested = wire.DescribeSnapshotResponse(
            height=self.view.height, size=size, digest=digest.digest()
        )

    def _next_to_digest(self) -> bytes:
        with self._store.through(self.view):
            return next(self._to_digest, b"")


class Snapshots:
    def __init__(self, own_name: str, store: ReplicaStore) -> None:
        self._own_name, self._store = own_name, store
        # Each is by the asker. These are of the block that is being carried out.
        self._due: dict[str, bytes] = {}
        self._refused: dict[str, bytes] = {}
        self._open: dict[str, _Snapshot] = {}
        # Of the write-ahead log. Some other reader may have kept it from being emptied.
        self._log_bytes_before = 0

    def note(self, asker: PartitionEntry, name: bytes) -> None:
        """In a block, so that all grant the same requests."""
        if len(name) == NAME_BYTES:
            is_granted = self._store.write(partial(_take_turn, asker.replica, self._store.clock()))
            if asker.replica != self._own_name:
                (self._due if is_granted else self._refused)[asker.replica] = name

    def open_due(self, result: BlockResult) -> None:
        """Between that block and the next."""
        self._bound_log()
        for asker, name in list(self._due.items()):
            if asker in self._open:
                self._open[asker].view.end()
            self._open[asker] = _Snapshot(name, self._store, self._store.new_view(result.time))
            del self._due[asker]

    def describe(self, asker: str, name: bytes) -> wire.DescribeSnapshotResponse:
        return self._named(asker, name).attested

    def chunk_at(self, asker: str, name: bytes, offset: int) -> bytes:
        snapshot = self._named(asker, name)
        chunk = snapshot.chunk_at(offset)
        if not chunk:
            snapshot.view.end()
        return chunk

    def end_overdue(self) -> None:
        for snapshot in list(self._open.values()):
            if snapshot.is_overdue:
                snapshot.view.end()

    def _bound_log(self) -> None:
        """It starts again only when none is open, and a liar could always keep one open."""
        if held := [one.view for one in self._open.values() if not one.view.is_ended]:
            database, log = self._store.file_sizes()
            if log - self._log_bytes_before > max(
                _MOST_GROWTH_BYTES, _MOST_GROWTH_TIMES * database
            ):
                for view in held:
                    view.end()
                self._store.try_empty_log()
                self._log_bytes_before = self._store.file_sizes()[1]
            self._log_bytes_before = min(self._log_bytes_before, log)

    def _named(self, asker: str, name: bytes) -> _Snapshot:
        snapshot = self._open.get(asker)
        if snapshot is None or snapshot.name != name:
            if self._refused.get(asker) == name:
                raise CutOff(f"{asker} asked for a snapshot too soon after its last")
            raise NotFound("no block has asked for that snapshot yet")
        if snapshot.view.is_ended:
            raise CutOff("an erasure, a long pause or too many later writes ended that snapshot")
        snapshot.used = time.monotonic()
        return snapshot


def _take_turn(asker: str, now: int, transaction: Transaction) -> bool:
    name = f"next snapshot {asker}"
    if now < int(transaction.meta.get(name) or 0):
        return False
    transaction.meta.set(name, str(now + _REST + _REST_A_NODE * transaction.frontier.size))
    return True
