"""One connection to SQLite, and the reader that needs no help from the writer's process."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

from fednode.errors import StorageFailure
from fednode.store.sql.database import Params, Row, Session, SqlTable
from fednode.store.sql.redo_file import RedoFile, decode_statement

SYNCED = "synchronous = FULL"
BUSY_SECONDS = 10

_TYPES = {"int": "INTEGER", "text": "TEXT", "blob": "BLOB"}
_WRITER_PATIENCE_SECONDS = 5
_PAUSE_SECONDS = 0.01


class SqliteSession(Session):
    connections = 1

    def __init__(self, path: Path, *pragmas: str, mode: str = "") -> None:
        self._path = path
        self._connection = self._connect(
            f"{path.absolute().as_uri()}?mode={mode}" if mode else path, is_uri=bool(mode)
        )
        try:
            for pragma in pragmas:
                self.run(f"PRAGMA {pragma}")
        except StorageFailure:
            self.close()
            raise

    def run(self, sql: str, params: Params = ()) -> None:
        try:
            self._connection.execute(sql, params)
        except sqlite3.Error as error:
            raise self._failure(error) from error

    def run_many(self, sql: str, rows: Iterable[Params]) -> None:
        try:
            self._connection.executemany(sql, rows)
        except sqlite3.Error as error:
            raise self._failure(error) from error

    def one(self, sql: str, params: Params = ()) -> Row | None:
        rows = self.all(sql, params)
        return rows[0] if rows else None

    def all(self, sql: str, params: Params = ()) -> list[Row]:
        try:
            return self._connection.execute(sql, params).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from error

    def scan(self, sql: str, params: Params = ()) -> AbstractContextManager[Iterator[Row]]:
        return self._scanning(sql, params)

    def create_table(self, table: SqlTable, *, exists_ok: bool = False) -> None:
        sql = table.create_sql(_TYPES, exists_ok=exists_ok)
        self.run(f"{sql} WITHOUT ROWID" if table.without_rowid else sql)

    def check_writer(self) -> None:
        """The directory's lock has seen to that."""

    def rehearse(self, write: Callable[[], None]) -> None:
        try:
            # In WAL mode, a power cut may lose this write, but harms no other.
            self.run("PRAGMA synchronous = NORMAL")
            write()
        finally:
            self.run(f"PRAGMA {SYNCED}")

    def close(self) -> None:
        self._connection.close()

    def epoch(self) -> int:
        """Names the state of the database that the redo file's records follow."""
        return int(SqliteSession.all(self, "PRAGMA user_version")[0][0])

    @contextmanager
    def _scanning(self, sql: str, params: Params) -> Iterator[Iterator[Row]]:
        try:
            with closing(self._connection.execute(sql, params)) as cursor:
                yield cursor
        except sqlite3.Error as error:
            raise self._failure(error) from error

    def _redo(self, statements: Iterable[bytes]) -> None:
        for sql, rows in map(decode_statement, statements):
            for row in rows:
                SqliteSession.run(self, sql, row)

    def _connect(self, target: str | Path, *, is_uri: bool = False) -> sqlite3.Connection:
        try:
            connection = sqlite3.connect(
                target,
                uri=is_uri,
                timeout=BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
        except sqlite3.Error as error:
            raise self._failure(error) from error
        # So that no statement of a redo file can reach another file.
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        return connection

    def _failure(self, error: sqlite3.Error) -> StorageFailure:
        return StorageFailure(f"{self._path}: {error}")


class SqliteSnapshot(SqliteSession):
    """Sees all that was acknowledged before it began, and nothing later. It changes no file.

    A running writer soon puts its redo records into the database. Those of one that is dead or
    stuck are applied to a private copy, in a temporary file that has no name.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, mode="ro")
        self._original = self._connection
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            file, epoch = RedoFile(path), self.epoch()
            statements = file.statements(epoch)
            deadline = time.monotonic() + _WRITER_PATIENCE_SECONDS
            while statements and self.epoch() == epoch and time.monotonic() < deadline:
                if not file.has_writer():
                    break
                time.sleep(_PAUSE_SECONDS)
            self.begin()
            if self.epoch() == epoch and statements:
                self._go_on_in_a_copy(statements)
            on_failure.pop_all()

    def close(self) -> None:
        super().close()
        self._original.close()

    def _go_on_in_a_copy(self, statements: list[bytes]) -> None:
        # The original stays open, since that is what an erasure waits for.
        self._connection = self._connect("")
        try:
            self._original.backup(self._connection)
        except sqlite3.Error as error:
            raise StorageFailure(
                f"cannot make a temporary copy of {self._path}: {error}",
                remedy="Open the peer once, as `fednode status` does. Then no copy is needed.",
            ) from error
        self.begin()
        self._redo(statements)
