"""The sessions on PostgreSQL: pooled readers, a snapshot, and the one writer.

Invariant: every write goes through the connection that holds the advisory lock. The server ends
that connection if it falls silent, and one that comes back writes only if nobody else has since.
"""

from __future__ import annotations

import logging
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg_pool import ConnectionPool

from fednode.errors import DatabaseAway, Fenced, StorageFailure, StoreBusy
from fednode.store.sql.database import Params, Row, Session, SqlTable
from fednode.store.sql.postgres_settings import SessionGuard
from fednode.store.tables.values import APPENDED, HELD_SPANS

if TYPE_CHECKING:
    from fednode.store.sql.postgres import Postgres

REMEDY = "Check the store's URL, the role's rights, and the database's own log."
# Long enough for the server to see that a killed peer has gone.
_LOCK_PATIENCE = "2s"
# One lock for each schema. The first number is arbitrary.
_LOCK = "SELECT pg_advisory_lock(1717920878, current_schema()::regnamespace::oid::int)"
_OPENED = "SELECT value FROM meta WHERE name = 'opened'"
# The log's root vouches for every write up to its last entry. This counts the commits that add no
# entry, such as a cosignature or a token's revocation, so that their loss shows too.
_UNLOGGED = "SELECT value FROM meta WHERE name = 'unlogged'"
_COUNT_UNLOGGED = """INSERT INTO meta SELECT 'unlogged', '1'
    WHERE pg_current_xact_id_if_assigned() IS NOT NULL
    ON CONFLICT (name) DO UPDATE SET value = (meta.value::bigint + 1)::text RETURNING value"""
# Names sort by their bytes, as in SQLite, so that a prefix is a range.
_TYPES = {"int": "BIGINT", "text": 'TEXT COLLATE "C"', "blob": "BYTEA"}
# A transaction that sends nothing for this many leases is stuck, and loses the lock.
_STUCK_LEASES = 6
# By table, the column that holds field values.
_ERASABLE = {table.name: table.column for table in APPENDED} | {HELD_SPANS: "proposals"}

Connection = psycopg.Connection[Any]

_log = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def _bound(sql: str) -> bytes:
    """With psycopg's mark for each parameter."""
    return sql.replace("?", "%b").encode()


def keep_no_samples(session: Session, table: str, name: str) -> None:
    """Of `table`, or its copy `name`. The planner's samples are out of an erasure's reach."""
    if column := _ERASABLE.get(table):
        session.run(f"ALTER TABLE {name} ALTER {column} SET STATISTICS 0")


class _Session(Session):
    connections = 1

    def __init__(self, database: Postgres) -> None:
        self._database = database

    @abstractmethod
    def _execute(self, sql: str, params: Params) -> psycopg.Cursor[Any]: ...

    def run(self, sql: str, params: Params = ()) -> None:
        with self._database.translating():
            self._execute(sql, params)

    def run_many(self, sql: str, rows: Iterable[Params]) -> None:
        for row in rows:
            self.run(sql, row)

    def one(self, sql: str, params: Params = ()) -> Row | None:
        rows = self.all(sql, params)
        return rows[0] if rows else None

    def all(self, sql: str, params: Params = ()) -> list[Row]:
        with self._database.translating():
            return self._execute(sql, params).fetchall()

    @contextmanager
    def scan(self, sql: str, params: Params = ()) -> Iterator[Iterator[Row]]:
        with self._database.translating():
            yield iter(self._execute(sql, params))

    def create_table(self, table: SqlTable, *, exists_ok: bool = False) -> None:
        self.run(table.create_sql(_TYPES, exists_ok=exists_ok))
        keep_no_samples(self, table.name, table.name)

    def check_writer(self) -> None:
        self.run("SELECT 1")

    def rehearse(self, write: Callable[[], None]) -> None:
        """The server would soon sync any write. This needs the same rights and table lock."""
        self.run("UPDATE meta SET value = value WHERE false")


def _execute(connection: Connection, sql: str, params: Params) -> psycopg.Cursor[Any]:
    return connection.execute(_bound(sql), list(params) or None, binary=True)


def _number(cursor: psycopg.Cursor[Any]) -> int:
    row = cursor.fetchone()
    return int(row[0]) if row else 0


class ReaderSession(_Session):
    def __init__(self, database: Postgres, pool: ConnectionPool[Connection]) -> None:
        super().__init__(database)
        self._pool = pool

    def close(self) -> None:
        """It holds no connection."""

    def _execute(self, sql: str, params: Params) -> psycopg.Cursor[Any]:
        with self._pool.connection() as connection:
            try:
                return _execute(connection, sql, params)
            except psycopg.OperationalError:
                if not connection.broken:
                    raise
        # The server has restarted, so the other idle connections are dead too.
        self._pool.check()
        with self._pool.connection() as connection:
            return _execute(connection, sql, params)


class SnapshotSession(_Session):
    def __init__(self, database: Postgres) -> None:
        super().__init__(database)
        self._connection = database.connect()
        tables = [name for name in _ERASABLE if self.all("SELECT to_regclass(?)", (name,))[0][0]]
        self.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        # A table that a scrub wrote anew after the snapshot began would look empty in it.
        for table in tables:
            self.run(f"LOCK TABLE {table} IN ACCESS SHARE MODE")

    def _execute(self, sql: str, params: Params) -> psycopg.Cursor[Any]:
        return _execute(self._connection, sql, params)

    @contextmanager
    def scan(self, sql: str, params: Params = ()) -> Iterator[Iterator[Row]]:
        """A whole table may be asked for, so the server holds the rows back."""
        with self._database.translating(), self._connection.cursor("scan", binary=True) as cursor:
            yield iter(cursor.execute(_bound(sql), list(params) or None))

    def close(self) -> None:
        self._connection.close()


class WriterSession(_Session):
    def __init__(self, database: Postgres) -> None:
        super().__init__(database)
        self._wait_cancelled = False
        self._connection, self._guard = self._locked()
        # The count of opens, as this peer's own left it.
        self._opened = 0
        self._unlogged = 0
        self._adds_entry = False
        self._in_transaction = False
        self._last_sent = time.monotonic()
        self._fenced: Fenced | None = None
        self._is_away = False
        self._closed = threading.Event()
        threading.Thread(target=self._keep_alive, name="fednode-lease", daemon=True).start()

    def _locked(self) -> tuple[Connection, SessionGuard]:
        database, lease = self._database, round(self._database.lease * 1000)
        connection = database.connect()
        connection.add_notice_handler(self._note_cancelled_wait)
        try:
            with database.translating():
                guard = SessionGuard(database.name, connection, database.connect)
                connection.execute(
                    f"SET idle_session_timeout = {lease}; SET tcp_user_timeout = {lease}; "
                    f"SET idle_in_transaction_session_timeout = {lease}; "
                    f"SET lock_timeout = '{_LOCK_PATIENCE}'; SET client_min_messages = warning; "
                    "SELECT set_config('synchronous_commit', 'on', false) "
                    "WHERE current_setting('synchronous_commit') <> 'remote_apply'".encode()
                )
                try:
                    held = connection.execute(_LOCK).fetchall()[0][0] is not None
                except psycopg.errors.LockNotAvailable:
                    raise StoreBusy(f"another peer is writing to {database.name}") from None
            if not held:
                raise StorageFailure(
                    f"{database.name} has no schema that this user may use", remedy=REMEDY
                )
        except BaseException:
            connection.close()
            raise
        return connection, guard

    def begin(self) -> None:
        with self._database.translating():
            self._send(lambda: self._guard.check(begin=True))
        self._in_transaction, self._adds_entry = True, False

    def commit(self) -> None:
        unlogged = self._unlogged
        with self._database.translating():
            try:
                if self._opened and not self._adds_entry:
                    unlogged = _number(self._execute(_COUNT_UNLOGGED, ())) or unlogged
                answer = self._execute("COMMIT", ()).statusmessage
            finally:
                self._in_transaction = False
            # PostgreSQL answers so, with no error, if a statement of the transaction had failed.
            if answer != "COMMIT":
                raise StorageFailure(f"{self._database.name} rolled the transaction back")
            self._opened = self._opened or _number(self._connection.execute(_OPENED))
        self._unlogged = unlogged

    def roll_back(self) -> None:
        try:
            super().roll_back()
        finally:
            self._in_transaction = self._adds_entry = False

    def roll_back_to(self, name: str) -> None:
        # An entry from before the savepoint may remain, but a count too many does no harm.
        self._adds_entry = False
        super().roll_back_to(name)

    def note_log_entry(self) -> None:
        self._adds_entry = True

    def check_writer(self) -> None:
        with self._database.translating():
            self._send(lambda: self._guard.check(begin=False))

    def run_many(self, sql: str, rows: Iterable[Params]) -> None:
        with self._database.translating(), self._connection.cursor() as cursor:
            cursor.executemany(_bound(sql), rows)

    def _execute(self, sql: str, params: Params) -> psycopg.Cursor[Any]:
        return self._send(lambda: _execute(self._connection, sql, params))

    def _send(self, statement: Callable[[], psycopg.Cursor[Any]]) -> psycopg.Cursor[Any]:
        try:
            cursor = self._reconnecting(statement)
            self._check_replicated(self._connection)
        finally:
            self._last_sent = time.monotonic()
        return cursor

    def _reconnecting(self, statement: Callable[[], psycopg.Cursor[Any]]) -> psycopg.Cursor[Any]:
        try:
            return statement()
        except psycopg.Error:
            if self._in_transaction or not self._connection.closed or self._closed.is_set():
                raise
        self._reconnect()
        return statement()

    def _note_cancelled_wait(self, notice: psycopg.errors.Diagnostic) -> None:
        self._wait_cancelled |= notice.source_function == "SyncRepWaitForLSN"

    def _check_replicated(self, connection: Connection) -> None:
        """A commit whose wait for the replica is cancelled succeeds, with only a warning."""
        if self._wait_cancelled:
            self._wait_cancelled = False
            # The next connection waits for the replica before it reads anything.
            with connection.lock:
                connection.close()
            raise DatabaseAway(f"{self._database.name} stopped waiting for its replica")

    def _reconnect(self) -> None:
        if self._fenced:
            raise Fenced(str(self._fenced), remedy=self._fenced.remedy)
        if not self._is_away:
            self._is_away = True
            _log.warning("lost the connection to %s", self._database.name)
        try:
            self._connection, self._guard = self._resumed()
        except Fenced as fenced:
            self._fenced = fenced
            raise
        self.connections += 1
        self._is_away = False
        _log.info("connected again to %s", self._database.name)

    def _resumed(self) -> tuple[Connection, SessionGuard]:
        try:
            connection, guard = self._locked()
        except StoreBusy:
            # It may be this peer's own old connection, which the server has yet to miss.
            with closing(self._database.connect()) as connection:
                self._check_as_left(connection)
            raise DatabaseAway(
                f"{self._database.name} has not yet freed the writer's lock"
            ) from None
        try:
            self._check_as_left(connection)
            # As a write, it waits until a replica has any commit whose answer was lost.
            connection.execute("UPDATE meta SET value = value WHERE name = 'opened'")
            self._check_replicated(connection)
        except BaseException:
            connection.close()
            raise
        return connection, guard

    def _check_as_left(self, connection: Connection) -> None:
        name, opened = self._database.name, _number(connection.execute(_OPENED))
        if not self._opened:
            raise DatabaseAway(f"{name} went away while the store was being opened")
        if opened > self._opened:
            raise Fenced(f"another peer has taken over {name}")
        if opened < self._opened or _number(connection.execute(_UNLOGGED)) < self._unlogged:
            raise Fenced(
                f"the database has lost some of this peer's writes: {name} is behind",
                remedy="Go back to the server that has them, or run `fednode recover`.",
            )

    def _keep_alive(self) -> None:
        while not self._closed.wait(self._database.lease / 4):
            silent = time.monotonic() - self._last_sent
            if not self._in_transaction or silent < _STUCK_LEASES * self._database.lease:
                with suppress(psycopg.Error):
                    self._connection.execute("SELECT 1")

    def close(self) -> None:
        self._closed.set()
        with self._connection.lock:
            self._connection.close()
