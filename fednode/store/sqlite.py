"""SQLite in WAL mode, with one sync for each transaction."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fednode.errors import StorageFailure
from fednode.files import sync_directory
from fednode.store.database import BetweenCommits, Params, Row, Session

_SAFE = ("synchronous = FULL", "fullfsync = ON")
_DEFINITION = "SELECT sql FROM sqlite_schema WHERE name = ?"
_BUSY_SECONDS = 10
_CHECKPOINT_PAGES = 4000
# Each of these is about as much as commits may be kept waiting for.
_TURN_PAGES = 128
_TURN_MILLISECONDS = 20


class Sqlite:
    is_shared = False

    def __init__(self, path: Path) -> None:
        self.name = os.path.realpath(path)
        self._path = path

    def writer(self) -> _Session:
        try:
            if not self._path.exists():
                # It holds field values, and SQLite gives its side files the same mode.
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
                sync_directory(self._path.parent)
            is_new = not self._path.stat().st_size
        except OSError as error:
            raise StorageFailure(f"cannot create {self._path}: {error.strerror}") from error
        return _Session(
            self._path,
            # Rows of about a kilobyte waste less of a larger page.
            *(("page_size = 8192", "auto_vacuum = INCREMENTAL") if is_new else ()),
            "journal_mode = WAL",
            *_SAFE,
            "secure_delete = ON",
            "cache_size = -65536",
            "temp_store = MEMORY",
            f"wal_autocheckpoint = {_CHECKPOINT_PAGES}",
            "journal_size_limit = 67108864",
        )

    def reader(self) -> _Session:
        # One that could write might take itself for the last user, and delete a live peer's log.
        return _Session(self._path, mode="ro")

    def snapshot(self) -> _Session:
        session = self.reader()
        session.run("BEGIN")
        return session

    def exists(self) -> bool:
        if not self._path.exists():
            return False
        with closing(self.reader()) as session:
            return session.one("SELECT 1 FROM sqlite_schema WHERE name = 'meta'") is not None

    def faults(self, session: Session) -> list[str]:
        return [row[0] for row in session.all("PRAGMA integrity_check(20)") if row[0] != "ok"]

    def files(self) -> _Files:
        return _Files(self._path)

    def weaknesses(self) -> list[str]:
        return []

    def close(self) -> None:
        pass


class _Files:
    blanks_in_place = True

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def rewriting(self, between_commits: BetweenCommits) -> Iterator[None]:
        """Checkpoints move to this thread, since one may have a long read's backlog to copy."""

        def checkpoint_after(pages: int) -> None:
            between_commits(lambda writer: writer.run(f"PRAGMA wal_autocheckpoint = {pages}"))

        self._between_commits = between_commits
        busy = f"busy_timeout = {_TURN_MILLISECONDS}"
        with closing(_Session(self._path, *_SAFE, busy, mode="rw")) as self._own:
            checkpoint_after(0)
            try:
                yield
            finally:
                checkpoint_after(_CHECKPOINT_PAGES)

    def has(self, session: Session, table: str) -> bool:
        return session.one(_DEFINITION, (table,)) is not None

    def make_like(self, session: Session, table: str, name: str) -> None:
        columns = session.all(_DEFINITION, (table,))[0][0].partition("(")[2]
        session.run(f"CREATE TABLE {name} ({columns}")

    def try_lock(self, session: Session, table: str) -> bool:
        return True

    def rename(self, session: Session, table: str, name: str) -> None:
        session.run(f"ALTER TABLE {table} RENAME TO {name}")

    def clear(self, session: Session, table: str) -> None:
        session.run(f"DELETE FROM {table}")

    def keep_up(self) -> None:
        self._pages_behind()

    def give_back_some(self) -> bool:
        def shrink(writer: Session) -> None:
            writer.run("BEGIN")
            try:
                # Python runs this statement for only one page at a time.
                for _ in range(_TURN_PAGES):
                    writer.run("PRAGMA incremental_vacuum(1)")
                writer.run("COMMIT")
            except BaseException:
                with suppress(StorageFailure):
                    writer.run("ROLLBACK")
                raise

        sql = "SELECT auto_vacuum AND freelist_count FROM pragma_auto_vacuum, pragma_freelist_count"
        if can_shrink := bool(self._own.all(sql)[0][0]):
            self._between_commits(shrink)
        return can_shrink

    def try_empty_log(self) -> bool:
        answers: list[Row] = []
        if self._pages_behind() <= _TURN_PAGES:
            truncate = "PRAGMA wal_checkpoint(TRUNCATE)"
            self._between_commits(lambda _: answers.extend(self._own.all(truncate)))
        return any(not is_busy for is_busy, *_ in answers)

    def _pages_behind(self) -> int:
        ((_, logged, copied),) = self._own.all("PRAGMA wal_checkpoint(PASSIVE)")
        return int(logged - copied)


class _Session:
    connections = 1

    def __init__(self, path: Path, *pragmas: str, mode: str = "") -> None:
        self._path = path
        try:
            self._connection = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode={mode}" if mode else path,
                uri=bool(mode),
                timeout=_BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
        except sqlite3.Error as error:
            raise self._failure(error) from error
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

    @contextmanager
    def scan(self, sql: str, params: Params = ()) -> Iterator[Iterator[Row]]:
        try:
            with closing(self._connection.execute(sql, params)) as cursor:
                yield cursor
        except sqlite3.Error as error:
            raise self._failure(error) from error

    def check_writer(self) -> None:
        """The directory's lock has seen to that."""

    def close(self) -> None:
        self._connection.close()

    def _failure(self, error: sqlite3.Error) -> StorageFailure:
        return StorageFailure(f"{self._path}: {error}")
