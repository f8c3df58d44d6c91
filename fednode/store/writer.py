"""Group commit: one transaction and one sync for everyone who is waiting.

The first waiter runs the whole group on its own thread, so a lone caller pays no hand-off.
Nobody is answered, and no size is published, before the sync.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from fednode.errors import Closed, FednodeError, Fenced, Overloaded, StorageFailure
from fednode.store.growth import Growth
from fednode.store.tables.access import StoredToken
from fednode.store.transaction import Transaction
from fednode.tlog.frontier import Frontier

T = TypeVar("T")

MAX_WAITING = 4096

_PROBE = "write probe"
_LONGEST_REST_SECONDS = 1.0


class _Job(Generic[T]):
    result: T

    def __init__(self, work: Callable[[Transaction], T]) -> None:
        self.work = work
        self.error: Exception | None = None
        self.done = False


class Writer:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._changed = threading.Condition()
        self._waiting: list[_Job[Any]] = []
        self._joined = 0
        self._bulk = threading.Lock()
        self._leading = False
        self._closed = False
        self._stale = False
        self._connections = transaction.session.connections
        self.durable = transaction.frontier.copy()
        self.growth = Growth(self.durable.size)
        # Those that readers have looked up. It is replaced before a revocation is answered.
        self.tokens: dict[bytes, StoredToken] = {}

    def submit(self, work: Callable[[Transaction], T]) -> T:
        """Runs `work` whole or not at all, and returns once what it wrote is durable."""
        job = _Job(work)
        group = self._join(job)
        if group:
            try:
                self._commit(group)
            finally:
                with self._changed:
                    for member in group:
                        member.done = True
                    self._leading = False
                    self._changed.notify_all()
        if job.error is not None:
            raise job.error
        return job.result

    def submit_bulk(self, work: Callable[[Transaction], T]) -> T:
        """One at a time. If other writes had to wait, they get as long before the next."""
        with self._bulk:
            began, before = time.monotonic(), self._joined
            result = self.submit(work)
            if self._joined > before + 1:
                # Before the answer, since preparing the caller's next write would slow them too.
                time.sleep(min(time.monotonic() - began, _LONGEST_REST_SECONDS))
            return result

    def exclusively(self, work: Callable[[Transaction], None]) -> None:
        """Runs `work` between two groups, outside any transaction."""
        with self._changed:
            self._changed.wait_for(lambda: not self._leading)
            if self._closed:
                raise Closed("the peer is closed")
            self._leading = True
        try:
            work(self._transaction)
        finally:
            with self._changed:
                self._leading = False
                self._changed.notify_all()

    def confirm(self) -> None:
        self.exclusively(self._confirm)

    def probe(self, value: str, *, synced: bool) -> None:
        """A write that nothing depends on. It is no commit, so a replica that lacks it is whole."""

        def work(transaction: Transaction) -> None:
            if self._stale:
                self._roll_back()
            self._confirm(transaction)
            write = partial(transaction.meta.set, _PROBE, value)
            if synced:
                write()
            else:
                transaction.session.rehearse(write)

        self.exclusively(work)

    def close(self) -> None:
        self.growth.end(Closed("the peer is closed"))
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._leading and not self._waiting)
        self._transaction.session.close()

    def _join(self, job: _Job[Any]) -> list[_Job[Any]]:
        """Waits until another thread has run the job, or returns the group that this one leads."""
        with self._changed:
            if self._closed:
                raise Closed("the peer is closed")
            if len(self._waiting) >= MAX_WAITING:
                raise Overloaded(f"{MAX_WAITING:,} writes are already waiting")
            self._waiting.append(job)
            self._joined += 1
            try:
                while self._leading and not job.done:
                    self._changed.wait()
            except BaseException:
                with suppress(ValueError):
                    self._waiting.remove(job)
                # `close` may be waiting for this job alone.
                self._changed.notify_all()
                raise
            if job.done:
                return []
            group, self._waiting = self._waiting, []
            self._leading = True
            return group

    def _commit(self, group: list[_Job[Any]]) -> None:
        transaction = self._transaction
        try:
            if self._stale:
                self._roll_back()
            self._stale = True
            transaction.session.begin()
            self._check_nothing_lost()
            for job in group:
                self._attempt(job, alone=len(group) == 1)
            transaction.session.commit()
            self.durable = transaction.frontier.copy()
            self.growth.publish(self.durable.size, transaction.grown_runs)
            transaction.grown_runs.clear()
            self._stale = False
        except BaseException as error:
            for job in group:
                if job.error is not error:
                    job.error = _as_shared(error)
            with suppress(FednodeError):
                self._roll_back()
            if not isinstance(error, Exception):
                raise
        finally:
            if transaction.secrets.has_revoked:
                self.tokens, transaction.secrets.has_revoked = {}, False

    def _attempt(self, job: _Job[Any], *, alone: bool) -> None:
        """A job that fails takes back its own writes only."""
        session = self._transaction.session
        if not alone:
            session.savepoint("job")
        try:
            job.result = job.work(self._transaction)
            if not alone:
                session.release("job")
        except Exception as error:
            job.error = error
            if alone:
                raise
            session.roll_back_to("job")
            session.release("job")
            self._transaction.reload()

    def _confirm(self, transaction: Transaction) -> None:
        transaction.session.check_writer()
        self._check_nothing_lost()

    def _check_nothing_lost(self) -> None:
        """A new connection may be to a replica that was behind."""
        transaction, durable = self._transaction, self.durable
        if transaction.session.connections != self._connections:
            transaction.reload()
            held = transaction.frontier.size >= durable.size
            if (
                not held
                or Frontier.read(durable.size, transaction.tree.reader()).root() != durable.root()
            ):
                raise Fenced(
                    f"the database has lost some of this peer's {durable.size:,} entries",
                    remedy="Go back to the server that has them, or run `fednode recover`.",
                )
            self._connections = transaction.session.connections

    def _roll_back(self) -> None:
        # After some failures the database has already ended the transaction.
        with suppress(StorageFailure):
            self._transaction.session.roll_back()
        self._transaction.reload()
        self._stale = False


def _as_shared(error: BaseException) -> FednodeError:
    if not isinstance(error, Fenced | StorageFailure):
        error = StorageFailure(f"{type(error).__name__} in the writer")
    return error.at("the write may not have been stored")
