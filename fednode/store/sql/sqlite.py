"""SQLite in WAL mode, with one sync for each transaction: of its log, or of the redo file."""

from __future__ import annotations

import os
from contextlib import closing
from operator import itemgetter
from pathlib import Path

from fednode.errors import StorageFailure
from fednode.file_writing import sync_directory
from fednode.store.sql.database import BetweenCommits, Session
from fednode.store.sql.sqlite_session import BUSY_SECONDS, SYNCED, SqliteSession, SqliteSnapshot
from fednode.store.sql.sqlite_writer import SqliteReader, SqliteWriter

_COLUMNS = 'SELECT name, type, "notnull", pk FROM pragma_table_info(?) ORDER BY cid'
_INDEXES = 'SELECT name, origin, "unique" FROM pragma_index_list(?)'
_INDEXED = "SELECT name FROM pragma_index_info(?) ORDER BY seqno"
# Each of these is about as much as commits may be kept waiting for.
_TURN_PAGES = 128
_TURN_MILLISECONDS = 20


class Sqlite:
    is_shared = False
    _writer: SqliteWriter | None = None

    def __init__(self, path: Path) -> None:
        self.name = os.path.realpath(path)
        self._path = path

    def writer(self) -> Session:
        try:
            if not self._path.exists():
                # It holds field values, and SQLite gives its side files the same mode.
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
                sync_directory(self._path.parent)
            is_new = not self._path.stat().st_size
        except OSError as error:
            raise StorageFailure(f"cannot create {self._path}: {error.strerror}") from error
        self._writer = SqliteWriter(
            self._path,
            # Rows of about a kilobyte waste less of a larger page.
            *(("page_size = 8192", "auto_vacuum = INCREMENTAL") if is_new else ()),
            "journal_mode = WAL",
            SYNCED,
            "fullfsync = ON",
            "secure_delete = ON",
            "cache_size = -65536",
            "temp_store = MEMORY",
            # The commit that passes this waits for the checkpoint.
            "wal_autocheckpoint = 1000",
            "journal_size_limit = 67108864",
        )
        return self._writer

    def reader(self) -> Session:
        return SqliteReader(self._path, self._writer) if self._writer else self.snapshot()

    def snapshot(self) -> Session:
        return SqliteSnapshot(self._path)

    def exists(self) -> bool:
        if not self._path.exists():
            return False
        with closing(SqliteSession(self._path, mode="ro")) as session:
            return session.one("SELECT 1 FROM sqlite_schema WHERE name = 'meta'") is not None

    def faults(self, session: Session) -> list[str]:
        return [row[0] for row in session.all("PRAGMA integrity_check(20)") if row[0] != "ok"]

    def files(self, between_commits: BetweenCommits) -> _Files:
        return _Files(between_commits, self._writer)

    def weaknesses(self) -> list[str]:
        return []

    def close(self) -> None:
        pass


class _Files:
    blanks_in_place = True

    def __init__(self, between_commits: BetweenCommits, writer: SqliteWriter | None) -> None:
        self._writer = writer
        # Before 3.51.3, a checkpoint beside another connection's commit can corrupt the file.
        self._between_commits = between_commits

    def has(self, session: Session, table: str) -> bool:
        return session.one("SELECT 1 FROM sqlite_schema WHERE name = ?", (table,)) is not None

    def make_like(self, session: Session, table: str, name: str) -> None:
        """SQLite has no LIKE. This copies plain columns, keys and indexes, and no more."""
        columns = session.all(_COLUMNS, (table,))
        parts = [f"{column} {type}{' NOT NULL' * needed}" for column, type, needed, _ in columns]
        key = [column for column, *_, place in sorted(columns, key=itemgetter(3)) if place]
        parts.append(f"PRIMARY KEY ({', '.join(key)})")
        indexes = []
        for index, origin, is_unique in session.all(_INDEXES, (table,)):
            indexed = ", ".join(column for (column,) in session.all(_INDEXED, (index,)))
            if origin == "u":
                parts.append(f"UNIQUE ({indexed})")
            elif origin == "c":
                # SQLite cannot rename an index, so each has two names by turns.
                other = index.removesuffix("_2") if index.endswith("_2") else f"{index}_2"
                indexes.append(f"CREATE {'UNIQUE ' * is_unique}INDEX {other} ON {name} ({indexed})")
        for statement in (f"CREATE TABLE {name} ({', '.join(parts)})", *indexes):
            session.run(statement)

    def try_lock(self, session: Session, table: str) -> bool:
        return True

    def rename(self, session: Session, table: str, name: str) -> None:
        session.run(f"ALTER TABLE {table} RENAME TO {name}")

    def clear(self, session: Session, table: str) -> None:
        session.run(f"DELETE FROM {table}")

    def keep_up(self) -> None:
        self._between_commits(lambda writer: writer.all("PRAGMA wal_checkpoint(PASSIVE)"))

    def give_back_some(self, session: Session) -> bool:
        sql = "SELECT auto_vacuum AND freelist_count FROM pragma_auto_vacuum, pragma_freelist_count"
        if not session.all(sql)[0][0]:
            return False
        # Python runs this statement for only one page at a time.
        for _ in range(_TURN_PAGES):
            session.run("PRAGMA incremental_vacuum(1)")
        return True

    def try_empty_log(self) -> bool:
        def truncate(writer: Session) -> bool:
            if self._writer:
                self._writer.remove_redo_file()
            writer.run(f"PRAGMA busy_timeout = {_TURN_MILLISECONDS}")
            try:
                return not writer.all("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
            finally:
                writer.run(f"PRAGMA busy_timeout = {1000 * BUSY_SECONDS}")

        emptied: list[bool] = []
        self._between_commits(lambda writer: emptied.append(truncate(writer)))
        return all(emptied)
