"""The session that writes to SQLite. In a burst, many commits share one of SQLite's transactions.

SQLite writes a page of every table and index that a transaction touched. So in a burst its
transaction stays open, and each commit is made durable by one record in the redo file. To
*settle* is to commit that transaction, with a new epoch, which makes the records void. That
happens when the file is full, when the oldest record has waited long enough, and for any reader.

Records are written only if SQLite's last commit succeeded, and was the one that set their epoch.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from fednode.errors import StorageFailure
from fednode.processes import STORE
from fednode.store.sql.database import Params, Row
from fednode.store.sql.redo_file import RedoFile, encode_statement
from fednode.store.sql.sqlite_session import SqliteSession

# A burst is so many commits with no read and no pause. A record that is settled at once is waste.
BURST_COMMITS = 4
# The longest pause in a burst, and the age at which the next commit settles. At twice that, a
# timer does, which is as long as a reader in another process waits.
HOLD_SECONDS = 0.1
# A larger commit fills the pages that it touches, and goes straight to the database.
_RECORD_BYTES = 2**17


class SqliteWriter(SqliteSession):
    def __init__(self, path: Path, *pragmas: str) -> None:
        # Readers and the timer may settle between any two statements.
        self._lock = threading.RLock()
        self._file = RedoFile(path)
        self._file.check_no_writer()
        # Zero unless records may be written, or have been.
        self._epoch = 0
        # The file may have records of this epoch. These are the acknowledged ones' statements.
        self._is_unsettled = False
        self._acknowledged: list[bytes] = []
        # The statements of the caller's open transaction, while it may still become a record.
        self._pending: list[bytes] | None = None
        self._pending_bytes = self._changes_before = 0
        # SQLite's open transaction may hold something other than those two lists.
        self._is_in_doubt = False
        self._streak = 0
        self._last_commit = self._settle_by = 0.0
        self._timer: threading.Timer | None = None
        self._is_open = False
        super().__init__(path, *pragmas)
        try:
            self._epoch = self.epoch()
            self._acknowledged = self._file.statements(self._epoch)
            # Void records too, since a killed process may not have synced what made them so.
            self._is_unsettled = self._is_in_doubt = self._file.exists()
            self.remove_redo_file()
        except BaseException:
            self.close()
            raise
        self._is_open = True

    def run(self, sql: str, params: Params = ()) -> None:
        self._write(super().run, sql, params, (params,))

    def run_many(self, sql: str, rows: Iterable[Params]) -> None:
        if rows := list(rows):
            self._write(super().run_many, sql, rows, rows)

    def all(self, sql: str, params: Params = ()) -> list[Row]:
        with self._turn():
            if self._pending is None or self._is_in_doubt:
                self._settle()
            try:
                return super().all(sql, params)
            except BaseException:
                # After some failures SQLite has rolled back.
                self._is_in_doubt = self._pending is not None
                raise

    def scan(self, sql: str, params: Params = ()) -> AbstractContextManager[Iterator[Row]]:
        with self._turn():
            # Its cursor would not outlive a later settling.
            self._settle()
        return super().scan(sql, params)

    def begin(self) -> None:
        with self._turn():
            if time.monotonic() - self._last_commit > HOLD_SECONDS:
                self._streak = 0
            if self._is_in_doubt or self._streak < BURST_COMMITS:
                self._settle()
            if not self._is_unsettled:
                super().run("BEGIN")
            self._pending, self._pending_bytes = [] if self._epoch else None, 0
            self._changes_before = self._connection.total_changes

    def commit(self) -> None:
        with self._turn():
            if self._is_in_doubt:
                self._settle()
            pending, self._pending = self._pending, None
            self._is_in_doubt = pending is not None
            if pending is None and self._connection.total_changes == self._changes_before:
                super().run("COMMIT")
            elif pending == []:
                if not self._is_unsettled:
                    super().run("COMMIT")
            else:
                self._streak += 1
                if pending is None or not self._try_record(pending):
                    self._commit_with(self._next_epoch())
            self._is_in_doubt = False
            self._last_commit = time.monotonic()

    def roll_back(self) -> None:
        with self._turn():
            self._roll_back()

    def settle_or_read(self, sql: str, params: Params) -> list[Row] | None:
        """None once other connections see every commit. If the disk prevents that, the rows."""
        self._streak = 0
        if not self._is_unsettled:
            return None
        with self._turn():
            with suppress(StorageFailure):
                self._settle_if_open()
            if not (self._is_unsettled and self._is_open):
                return None
            self._rebuild()
            return super().all(sql, params)

    def remove_redo_file(self) -> None:
        """With all the values that its void records hold."""
        with self._turn():
            self._streak = 0
            self._settle()
            self._file.remove()

    def close(self) -> None:
        with self._turn():
            if self._is_open:
                # Whoever opens the store next redoes what cannot be settled now.
                with suppress(StorageFailure):
                    self._roll_back()
                    self._file.remove()
            self._is_open = False
            self._file.close()
            super().close()

    def _turn(self) -> threading.RLock:
        """The lock. A finalizer or a signal's handler would find this thread's change half made."""
        if self._lock._is_owned():  # type: ignore[attr-defined]
            raise StorageFailure(
                f"{self._path} was used in the middle of this thread's own call to it",
                remedy="Do not use an embedded peer in `__del__`. Hand that to another thread.",
            )
        return self._lock

    def _roll_back(self) -> None:
        self._is_in_doubt |= bool(self._pending) or not self._is_unsettled
        self._pending = None
        self._settle()

    def _write(
        self, run: Callable[[str, Any], None], sql: str, given: object, rows: Iterable[Params]
    ) -> None:
        with self._turn():
            statement = None if self._pending is None else self._encoded(sql, rows)
            if statement is None or self._pending is None or self._is_in_doubt:
                self._settle()
                run(sql, given)
                return
            self._is_in_doubt = True
            run(sql, given)
            self._pending.append(statement)
            self._is_in_doubt = False

    def _encoded(self, sql: str, rows: Iterable[Params]) -> bytes | None:
        """None if no record can hold it."""
        try:
            statement = encode_statement(sql, rows)
        except (TypeError, ValueError, OverflowError):
            return None
        self._pending_bytes += len(statement)
        return statement if self._pending_bytes <= _RECORD_BYTES else None

    def _try_record(self, statements: list[bytes]) -> bool:
        if not self._is_unsettled:
            self._timer = threading.Timer(2 * HOLD_SECONDS, self._settle_late)
            # So that a program which ends without closing its peer still settles.
            self._timer.daemon = False
            try:
                self._timer.start()
            except RuntimeError:
                return False
            self._settle_by = time.monotonic() + HOLD_SECONDS
            self._is_unsettled = True
        elif time.monotonic() > self._settle_by:
            return False
        if not self._file.try_append(statements):
            return False
        self._acknowledged += statements
        return True

    def _next_epoch(self) -> int:
        if self._streak < BURST_COMMITS:
            return 0
        # Random, so that no other copy of the database has it. Never the present one.
        epoch = (self._epoch + secrets.randbelow(2**31 - 2)) % (2**31 - 1) + 1
        try:
            self._file.start(epoch)
        except StorageFailure:
            self._streak = 0
            return 0
        return epoch

    def _commit_with(self, epoch: int) -> None:
        if epoch or self._is_unsettled:
            super().run(f"PRAGMA user_version = {epoch}")
        super().run("COMMIT")
        self._is_unsettled, self._acknowledged, self._epoch = False, [], epoch
        if self._timer:
            self._timer.cancel()

    def _settle(self) -> None:
        """Afterwards SQLite's transaction is the caller's alone, if the caller has one."""
        if self._is_unsettled or self._is_in_doubt:
            is_exact = not (self._is_in_doubt or self._pending)
            self._is_in_doubt = True
            if self._is_unsettled:
                if not is_exact:
                    self._rebuild()
                self._commit_with(0)
            self._abandon()
            if self._pending is not None:
                super().run("BEGIN")
                self._redo(self._pending)
        self._pending, self._epoch, self._is_in_doubt = None, 0, False

    def _settle_if_open(self) -> None:
        if self._is_unsettled and self._is_open:
            self._settle()

    def _settle_late(self) -> None:
        # The next commit meets the same failure, and reports it.
        with STORE, self._turn(), suppress(StorageFailure):
            self._settle_if_open()

    def _rebuild(self) -> None:
        """Leaves a transaction open that holds what was acknowledged, and no more."""
        self._abandon()
        super().run("BEGIN")
        if self.epoch() == self._epoch:
            self._redo(self._acknowledged)

    def _abandon(self) -> None:
        if self._connection.in_transaction:
            super().run("ROLLBACK")


class SqliteReader(SqliteSession):
    """In the writer's process. Each statement sees all that was acknowledged before it."""

    def __init__(self, path: Path, writer: SqliteWriter) -> None:
        # One that could write might take itself for the last user, and delete a live peer's log.
        super().__init__(path, mode="ro")
        self._writer = writer

    def all(self, sql: str, params: Params = ()) -> list[Row]:
        rows = self._writer.settle_or_read(sql, params)
        return super().all(sql, params) if rows is None else rows

    def scan(self, sql: str, params: Params = ()) -> AbstractContextManager[Iterator[Row]]:
        rows = self._writer.settle_or_read(sql, params)
        return super().scan(sql, params) if rows is None else nullcontext(iter(rows))
