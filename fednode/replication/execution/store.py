"""A replica's store. The code above it runs unchanged, in one of three settings.

In a block, all of a thread's writes and reads are one transaction, so a crash leaves a block
wholly done or not begun. In a view, a thread reads one snapshot. Otherwise it may write only what
this replica has heard from other members.
"""

from __future__ import annotations

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from fednode.errors import CutOff, StorageFailure
from fednode.store.blobs.shelves import Shelves
from fednode.store.schema import UNSCRUBBED
from fednode.store.scrubbing import Scrub
from fednode.store.sql.database import Database
from fednode.store.store import Store
from fednode.store.tables.access import StoredToken
from fednode.store.transaction import Tables, Transaction
from fednode.tlog.frontier import Frontier

T = TypeVar("T")

# Of the last block that was carried out. A store that has neither must be rebuilt.
HEIGHT, TIME = "replicated height", "replicated time"
_EMPTYING_SECONDS = 1.0
# SQLite's errors that a statement has wherever it runs. They leave its transaction open.
_OF_A_STATEMENT = (
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_TOOBIG,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_RANGE,
)


class NeedsOrder(Exception):
    """A read would have to write first, which only a block may."""


@dataclass
class BlockWork:
    transaction: Transaction
    time: int
    random: Callable[[int], bytes] = field(default=bytes)
    # Old bytes must be destroyed once it is durable.
    has_erased: bool = False
    # The code above may have swallowed it, and gone on with less than the other replicas.
    failure: StorageFailure | None = None

    def note(self, failure: StorageFailure) -> None:
        if not self.has_failed_here:
            self.failure = failure

    @property
    def has_failed_here(self) -> bool:
        """By this machine's disk or memory. SQLite may then have ended the whole transaction."""
        error: BaseException | None = self.failure
        while error is not None:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
            if code & 0xFF not in _OF_A_STATEMENT or isinstance(error, OSError | MemoryError):
                return True
            error = error.__context__
        return False


class View:
    """A snapshot, which any thread may read in turn, until an erasure ends it."""

    def __init__(self, reading: AbstractContextManager[Tables], at: int | None) -> None:
        self.lock = threading.RLock()
        self.is_ended = False
        with ExitStack() as held:
            self.tables = tables = held.enter_context(reading)
            tables.session.begin()
            held.callback(tables.session.roll_back)
            self.height = int(tables.meta.get(HEIGHT) or 0)
            self.time = at or max(int(tables.meta.get(TIME) or 0), time.time_ns() // 1000)
            self.log = Frontier.read(tables.nodes.size(), tables.tree.reader())
            self._held = held.pop_all()

    def until_ended(self, resource: AbstractContextManager[T]) -> T:
        """For a cursor, which would keep the snapshot's old pages past its transaction."""
        with self.lock:
            return self._held.enter_context(resource)

    def end(self) -> None:
        with self.lock:
            self.is_ended = True
            self._held.close()


class _Setting(threading.local):
    block: BlockWork | None = None
    view: View | None = None


class ReplicaStore(Store):
    def __init__(self, database: Database, partition: str, algorithm: str, base: Path) -> None:
        self.setting = _Setting()
        self._viewing = threading.Lock()
        self._views: list[View] = []
        # Or the writer might run a block on another write's thread, with more or less room for
        # recursion, and a deeply nested value would pass on some replicas only.
        self._writing = threading.Lock()
        self.scrubs = 0
        super().__init__(database, partition, algorithm, Shelves(base))

    def clock(self) -> int:
        within = self.setting.block or self.setting.view
        return time.time_ns() // 1000 if within is None else within.time

    @property
    def is_agreed(self) -> bool:
        """This thread's work must come out the same on every replica."""
        return bool(self.setting.block or self.setting.view)

    def in_block(self, at: int, work: Callable[[BlockWork], T]) -> T:
        def whole(transaction: Transaction) -> T:
            self.setting.block = block = BlockWork(transaction, at)
            try:
                return work(block)
            finally:
                self.setting.block = None

        with self._writing:
            return super().write(whole)

    def new_view(self, at: int | None = None) -> View:
        with self._viewing:
            view = View(super().reading(), at)
            self._views = [*(one for one in self._views if not one.is_ended), view]
            return view

    @contextmanager
    def through(self, view: View) -> Iterator[None]:
        with view.lock:
            if view.is_ended:
                raise CutOff("an erasure, or a long pause, ended this answer before its last page")
            self.setting.view = view
            try:
                yield
            finally:
                self.setting.view = None

    @property
    def durable(self) -> Frontier:
        if block := self.setting.block:
            return block.transaction.frontier.copy()
        return view.log if (view := self.setting.view) else super().durable

    @property
    def size(self) -> int:
        block = self.setting.block
        return block.transaction.frontier.size if block else self.durable.size

    def token(self, digest: bytes) -> StoredToken | None:
        if not self.is_agreed:
            return super().token(digest)
        with self.reading() as tables:
            return tables.secrets.token(digest)

    def reading(self) -> AbstractContextManager[Tables]:  # type: ignore[override]
        if block := self.setting.block:
            return nullcontext(block.transaction)
        return nullcontext(view.tables) if (view := self.setting.view) else super().reading()

    def write(self, work: Callable[[Transaction], T]) -> T:
        if block := self.setting.block:
            return _as_part(block, work)
        if self.setting.view:
            raise NeedsOrder

        def apart_from_the_log(transaction: Transaction) -> T:
            before, result = transaction.frontier.size, work(transaction)
            if transaction.frontier.size != before:
                raise NeedsOrder
            return result

        with self._writing:
            return super().write(apart_from_the_log)

    def write_bulk(self, work: Callable[[Transaction], T]) -> T:
        return self.write(work)

    def scrub(self, *, waits: bool = True) -> None:
        if block := self.setting.block:
            block.has_erased = True
            return
        with super().reading() as tables:
            # Or whoever keeps sending an erased packet again would end every snapshot.
            if not tables.meta.get(UNSCRUBBED):
                return
        with self._viewing:
            self.scrubs += 1
            for view in self._views:
                view.end()
            super().scrub(waits=waits)

    def file_sizes(self) -> tuple[int, int]:
        """Of the database, and of its write-ahead log, which grows while any view is open."""
        name = self._database.name
        return Path(name).stat().st_size, Path(f"{name}-wal").stat().st_size

    def try_empty_log(self) -> None:
        with suppress(StorageFailure):
            Scrub(self._database, self._writer, _EMPTYING_SECONDS).outlast_snapshots()

    def close(self) -> None:
        with self._viewing:
            for view in self._views:
                view.end()
            super().close()


def _as_part(block: BlockWork, work: Callable[[Transaction], T]) -> T:
    """Whole or not at all, as a single peer's write is."""
    transaction = block.transaction
    session = transaction.session
    if block.failure and block.has_failed_here:
        raise block.failure
    try:
        session.savepoint("part")
        try:
            result = work(transaction)
            session.release("part")
        except Exception:
            session.roll_back_to("part")
            session.release("part")
            transaction.reload()
            raise
    except StorageFailure as error:
        block.note(error)
        raise
    return result
