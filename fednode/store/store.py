"""One partition's store. Safe to use from many threads."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from fednode.errors import Closed, Damaged, FednodeError
from fednode.graph.hashing import algorithm_named
from fednode.store import schema
from fednode.store.blobs.bodies import Bodies
from fednode.store.blobs.shelves import Shelves
from fednode.store.descendants import RecentWalks
from fednode.store.scrubbing import Scrub
from fednode.store.sql.database import Database
from fednode.store.tables.access import StoredToken
from fednode.store.tables.nodes import NodeEntry, Wants
from fednode.store.transaction import Owner, Tables, Transaction
from fednode.store.writer import Writer
from fednode.tlog.frontier import Frontier
from fednode.v1 import node_pb2 as pb

T = TypeVar("T")

READER_PATIENCE_SECONDS = 600

_IDLE_READERS = 8
_REMEMBERED_TOKENS = 10_000
_log = logging.getLogger(__name__)


class Store:
    def __init__(
        self,
        database: Database,
        partition: str,
        algorithm: str,
        shelves: Shelves | None = None,
        object_threshold: int = sys.maxsize,
    ) -> None:
        self._database = database
        self.is_shared = database.is_shared
        self._owner = owner = Owner(
            partition, algorithm_named(algorithm), shelves or Shelves(Path())
        )
        self._lock = threading.Lock()
        # Held by whoever reads bodies in order to change them.
        self.rewriting_bodies = threading.Lock()
        self.is_erasing = False
        self.walks = RecentWalks()
        self._idle: list[Tables] = []
        self._closed = False
        session = database.writer()
        try:
            schema.prepare(session, partition, algorithm)
            schema.check_in_use(schema.Meta(session))
            transaction = Transaction(session, owner)
            self._sharing = transaction.sharing
            self._writer = Writer(transaction)
            self.growth = self._writer.growth
            self.bodies = Bodies(self._writer, owner.shelves, object_threshold, self.is_shared)
            # An erasure or a compaction may have been cut short.
            try:
                self.scrub(waits=False)
            except FednodeError as error:
                _log.warning("erased or moved values are not destroyed yet: %s", error)
        except BaseException:
            session.close()
            raise

    @property
    def durable(self) -> Frontier:
        """The log as far as it has been synced, which is as far as a head may go."""
        return self._writer.durable

    def confirm_writer(self) -> None:
        """Raises unless this process is still the one writer, of all that it has acknowledged."""
        if self.is_shared:
            self._writer.confirm()

    def probe(self, value: str, *, synced: bool) -> None:
        """Raises if a commit would. Only a synced one waits for the disk and for a replica."""
        self._writer.probe(value, synced=synced)

    def weaknesses(self) -> list[str]:
        return self._database.weaknesses()

    @property
    def size(self) -> int:
        return self._writer.durable.size

    def needs_object(self, lineage: str, reach: str, body: pb.Body) -> bool:
        """Whether it would add too much to the database, after what it shares with other values."""
        if not self.bodies.is_large(size := body.ByteSize()):
            return False
        with self.reading() as tables:
            spared = self._sharing.spares(lineage, reach, body, tables.strands)
        return self.bodies.is_large(size - spared)

    def shared_value(
        self, position: int, name: str, may_read: Callable[[str], bool]
    ) -> tuple[int, bytes] | None:
        """A field's encoding and value, if it lies in a strand and its run may be read."""
        if position >= self.size:
            return None
        with self.reading() as tables:
            if not may_read(tables.nodes.at(position).header.core.lineage):
                return None
            shares, found = tables.strands.shares_of(position), None
            with suppress(Damaged):
                number, encoding = tables.nodes.numbers_and_encodings(position).get(name, (-1, 0))
                if share := shares.get(number):
                    value = self._sharing.value_at(*share, encoding, may_read, tables.strands)
                    found = (encoding, value) if value else None
            # An erasure or a compaction may have come in between.
            return found if shares == tables.strands.shares_of(position) else None

    def token(self, digest: bytes) -> StoredToken | None:
        """Remembered, since a read for each call would end every burst of commits."""
        # Taken before the read, so that what a revocation overtakes is put where nobody looks.
        known = self._writer.tokens
        if (token := known.get(digest)) is None:
            with self.reading() as tables:
                token = tables.secrets.token(digest)
            # In a shared store, the peer that has taken over may revoke it.
            if token is not None and not self.is_shared and len(known) < _REMEMBERED_TOKENS:
                known[digest] = token
        return token

    def write(self, work: Callable[[Transaction], T]) -> T:
        return self._writer.submit(work)

    def write_bulk(self, work: Callable[[Transaction], T]) -> T:
        """For long writes that can wait, so that a flood of them leaves others their share."""
        return self._writer.submit_bulk(work)

    @contextmanager
    def reading(self) -> Iterator[Tables]:
        with self._lock:
            if self._closed:
                raise Closed("the peer is closed")
            tables = self._idle.pop() if self._idle else None
        tables = tables or Tables(self._database.reader(), self._owner)
        try:
            yield tables
        finally:
            with self._lock:
                if self._closed or len(self._idle) >= _IDLE_READERS:
                    tables.session.close()
                else:
                    self._idle.append(tables)

    def pages(
        self, positions: Sequence[int], wants: Wants = lambda _header, _name: True
    ) -> Iterator[list[tuple[NodeEntry, pb.Body]]]:
        """Holds no session between pages, so a slow consumer costs the writer nothing."""
        done = 0
        while done < len(positions):
            with self.reading() as tables:
                page = tables.nodes.page(positions, done, wants)
            done += len(page)
            yield page

    def scrub(self, *, waits: bool = True) -> None:
        """Returns once no file or object holds what was erased or moved."""
        scrub = Scrub(self._database, self._writer, READER_PATIENCE_SECONDS if waits else 0)
        try:
            with self.reading() as tables:
                has_discards = bool(tables.extents.discarded())
            if has_discards:
                self.bodies.sweep(scrub.outlast_snapshots)
        finally:
            scrub.run(self.reading)

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for tables in self._idle:
                tables.session.close()
        self._writer.close()
        self._database.close()
