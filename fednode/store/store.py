"""One partition's store. Safe to use from many threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from fednode.errors import Closed
from fednode.store import schema
from fednode.store.database import Database
from fednode.store.nodes import Entry
from fednode.store.tables import Tables, Transaction
from fednode.store.writer import Writer
from fednode.tlog.frontier import Frontier
from fednode.v1 import node_pb2 as pb

T = TypeVar("T")

_IDLE_READERS = 8


class Store:
    def __init__(self, database: Database, partition: str, algorithm: str) -> None:
        self._database = database
        self._partition = partition
        self._lock = threading.Lock()
        self._idle: list[Tables] = []
        self._closed = False
        session = database.writer()
        try:
            schema.prepare(session, partition, algorithm)
            self._writer = Writer(Transaction(session, partition))
            # An erasure may have been cut short.
            self.scrub()
        except BaseException:
            session.close()
            raise

    @property
    def durable(self) -> Frontier:
        """The log as far as it has been synced, which is as far as a head may go."""
        return self._writer.durable

    @property
    def size(self) -> int:
        return self._writer.durable.size

    def write(self, work: Callable[[Transaction], T]) -> T:
        return self._writer.submit(work)

    @contextmanager
    def reading(self) -> Iterator[Tables]:
        with self._lock:
            if self._closed:
                raise Closed("the peer is closed")
            tables = self._idle.pop() if self._idle else None
        tables = tables or Tables(self._database.reader(), self._partition)
        try:
            yield tables
        finally:
            with self._lock:
                if self._closed or len(self._idle) >= _IDLE_READERS:
                    tables.session.close()
                else:
                    self._idle.append(tables)

    def pages(self, positions: Sequence[int]) -> Iterator[list[tuple[Entry, pb.Body]]]:
        """Holds no session between pages, so a slow consumer costs the writer nothing."""
        done = 0
        while done < len(positions):
            with self.reading() as tables:
                page = tables.nodes.page(positions, done)
            done += len(page)
            yield page

    def scrub(self) -> None:
        """If anything was erased, rewrites the files so that none holds it."""

        def rewrite(transaction: Transaction) -> None:
            if transaction.meta.get(schema.UNSCRUBBED):
                transaction.session.scrub()
                transaction.meta.set(schema.UNSCRUBBED, "")

        self._writer.exclusively(rewrite)

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for tables in self._idle:
                tables.session.close()
        self._writer.close()
