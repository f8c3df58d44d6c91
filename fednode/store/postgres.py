"""PostgreSQL, with one writer among the peers that share it.

Invariant: every write goes through the connection that holds the advisory lock. The server ends
that connection if it falls silent, and one that comes back writes only if nobody else has since.
"""

from __future__ import annotations

import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import Any

from fednode.errors import (
    DatabaseAway,
    Fenced,
    InvalidInput,
    MissingExtra,
    StorageFailure,
    StoreBusy,
)
from fednode.store.database import Params, Row, Session

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict, make_conninfo
    from psycopg_pool import ConnectionPool
except ImportError:
    raise MissingExtra(
        "PostgreSQL needs the extra `postgresql`",
        remedy="Run `pip install '.[postgresql]'` in fednode's clone.",
    ) from None

_READERS = 8
_REMEDY = "Check the store's URL, the role's rights, and the database's own log."
_PATIENCE_SECONDS = 10
# Long enough for the server to see that a killed peer has gone.
_LOCK_PATIENCE = "2s"
# One lock for each schema. The first number is arbitrary.
_LOCK = "SELECT pg_advisory_lock(1717920878, current_schema()::regnamespace::oid::int)"
_OPENED = "SELECT value FROM meta WHERE name = 'opened'"
# Names sort by their bytes, as in SQLite, so that a prefix is a range.
_TYPES = {"INTEGER": "BIGINT", "BLOB": "BYTEA", "TEXT": 'TEXT COLLATE "C"', " WITHOUT ROWID": ""}
_OLDER_THAN = """SELECT pg_snapshot_xmin(pg_current_snapshot()) <= ?::xid8
    OR EXISTS (
        SELECT 1 FROM pg_stat_activity WHERE age(backend_xmin) >= age(?::xid8::xid)
        AND coalesce(datname = current_database(), true)
    )
    OR EXISTS (SELECT 1 FROM pg_replication_slots WHERE age(xmin) >= age(?::xid8::xid))"""
# A transaction that sends nothing for this many leases is stuck, and loses the lock.
_STUCK_LEASES = 6
_MISCONFIGURED = re.compile("FATAL: .*(does not exist|authentication failed|no pg_hba.conf entry)")
_CREATED = re.compile(r"\s*CREATE TABLE (\w+)")
# By table, the column that holds field values.
_ERASABLE = {"bodies": "body", "foreign_nodes": "body", "held_spans": "proposals"}

Connection = psycopg.Connection[Any]


class Postgres:
    is_shared = True

    def __init__(self, url: str, lease: float) -> None:
        """`lease` is the seconds of silence after which the writer loses its lock."""
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:
            # The library's message would quote the password.
            raise InvalidInput(
                "the store's URL is not one that PostgreSQL reads",
                remedy="Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE.",
            ) from None
        defaults: dict[str, Any] = {
            "application_name": "fednode",
            "client_encoding": "UTF8",
            "connect_timeout": _PATIENCE_SECONDS,
            "keepalives_idle": _PATIENCE_SECONDS,
            "tcp_user_timeout": 3000 * _PATIENCE_SECONDS,
        }
        self._conninfo = make_conninfo("", **(defaults | given))
        self.name = (
            f"the database {given.get('dbname', '')!r:.70} at {given.get('host', 'localhost')}"
        )
        self.lease = lease
        self._pool: ConnectionPool[Connection] | None = None
        self._lock = threading.Lock()

    def writer(self) -> Session:
        return _Writer(self)

    def reader(self) -> Session:
        """It holds a connection only for a statement, so any number of threads can have one."""
        with self._lock:
            self._pool = self._pool or ConnectionPool(
                self._conninfo,
                kwargs={"autocommit": True},
                min_size=1,
                max_size=_READERS,
                timeout=_PATIENCE_SECONDS / 2,
                reconnect_timeout=_PATIENCE_SECONDS / 2,
                open=True,
            )
            return _Reader(self, self._pool)

    def snapshot(self) -> Session:
        return _Snapshot(self)

    def exists(self) -> bool:
        with closing(self.snapshot()) as session:
            return session.all("SELECT to_regclass('meta')")[0][0] is not None

    def faults(self, session: Session) -> list[str]:
        """PostgreSQL leaves that to its own pg_amcheck, which needs a superuser."""
        return []

    def weaknesses(self) -> list[str]:
        session = self.reader()
        names = ("fsync", "full_page_writes", "synchronous_commit", "synchronous_standby_names")
        setting = {name: session.all("SELECT current_setting(?)", (name,))[0][0] for name in names}
        found = [
            f"{name} is off, so a power cut can lose signed entries"
            for name in names[:2]
            if setting[name] == "off"
        ]
        if setting["synchronous_commit"] in ("off", "local"):
            found.append(
                f"synchronous_commit is {setting['synchronous_commit']}, which is not durable; "
                "this peer turns it on for its own commits"
            )
        replicas = session.all("SELECT count(*) FROM pg_stat_replication")[0][0]
        if replicas and not setting["synchronous_standby_names"]:
            found.append("no replica is synchronous, so promoting one can lose signed entries")
        return found

    def close(self) -> None:
        with self._lock:
            if self._pool is not None:
                self._pool.close()

    def connect(self) -> Connection:
        with self.translating():
            return psycopg.connect(self._conninfo, autocommit=True)

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            # Only the first line: the others may quote a row.
            cause = error.diag.message_primary or str(error).partition("\n")[0]
            gone = isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08")[:2] in (
                "08",
                "57",
            )
            if gone and not _MISCONFIGURED.search(cause):
                raise DatabaseAway(f"{self.name}: {cause}") from error
            raise StorageFailure(f"{self.name}: {cause}", remedy=_REMEDY) from error


@lru_cache(maxsize=1024)
def _dialect(sql: str) -> str:
    if sql.lstrip().startswith("CREATE"):
        return re.sub("|".join(_TYPES), lambda match: _TYPES[match[0]], sql)
    return sql.replace("?", "%b").replace("IN ()", "IN (NULL)")


class _Session(ABC):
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

    def scrub(self) -> None:
        # VACUUM keeps any row that an older transaction might see, and says nothing of it.
        now, deadline = self.all("SELECT pg_current_xact_id()::text")[0][0], time.monotonic() + 2
        while self.all(_OLDER_THAN, (now,) * 3)[0][0]:
            if time.monotonic() > deadline:
                raise StorageFailure(
                    f"{self._database.name} keeps the old rows for an older transaction or replica",
                    remedy="Wait for it to end, as pg_stat_activity shows, and run this again.",
                )
            time.sleep(0.02)
        files = "SELECT " + ", ".join(f"pg_relation_filenode('{table}')" for table in _ERASABLE)
        (before,) = self.all(files)
        self.run(f"VACUUM FULL {', '.join(_ERASABLE)}")
        if set(before) & set(self.all(files)[0]):
            raise StorageFailure(
                f"{self._database.name} did not rewrite its tables",
                remedy="Make the peer's role the owner of the tables, and run this again.",
            )

    def check_writer(self) -> None:
        self.run("SELECT 1")


def _execute(connection: Connection, sql: str, params: Params) -> psycopg.Cursor[Any]:
    return connection.execute(_dialect(sql).encode(), list(params) or None, binary=True)


class _Reader(_Session):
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


class _Snapshot(_Session):
    def __init__(self, database: Postgres) -> None:
        super().__init__(database)
        self._connection = database.connect()
        self.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def _execute(self, sql: str, params: Params) -> psycopg.Cursor[Any]:
        return _execute(self._connection, sql, params)

    @contextmanager
    def scan(self, sql: str, params: Params = ()) -> Iterator[Iterator[Row]]:
        """A whole table may be asked for, so the server holds the rows back."""
        with self._database.translating(), self._connection.cursor("scan", binary=True) as cursor:
            yield iter(cursor.execute(_dialect(sql).encode(), list(params) or None))

    def close(self) -> None:
        self._connection.close()


class _Writer(_Session):
    def __init__(self, database: Postgres) -> None:
        super().__init__(database)
        self._connection = self._locked()
        # The count of opens, as this peer's own left it.
        self._opened: str | None = None
        self._in_transaction = False
        self._last_sent = time.monotonic()
        self._fenced = False
        self._closed = threading.Event()
        threading.Thread(target=self._keep_alive, name="fednode-lease", daemon=True).start()

    def _locked(self) -> Connection:
        database, lease = self._database, round(self._database.lease * 1000)
        connection = database.connect()
        try:
            with database.translating():
                connection.execute(
                    f"SET idle_session_timeout = {lease}; SET tcp_user_timeout = {lease}; "
                    f"SET idle_in_transaction_session_timeout = {lease}; "
                    f"SET lock_timeout = '{_LOCK_PATIENCE}'; "
                    "SELECT set_config('synchronous_commit', 'on', false) "
                    "WHERE current_setting('synchronous_commit') <> 'remote_apply'".encode()
                )
                try:
                    held = connection.execute(_LOCK).fetchall()[0][0] is not None
                except psycopg.errors.LockNotAvailable:
                    raise StoreBusy(f"another peer is writing to {database.name}") from None
            if not held:
                raise StorageFailure(
                    f"{database.name} has no schema that this user may use", remedy=_REMEDY
                )
        except BaseException:
            connection.close()
            raise
        return connection

    def _execute(self, sql: str, params: Params) -> psycopg.Cursor[Any]:
        try:
            cursor = self._send(sql, params)
        finally:
            self._last_sent = time.monotonic()
            if sql in ("COMMIT", "ROLLBACK"):
                self._in_transaction = False
        self._in_transaction |= sql == "BEGIN"
        if (table := _CREATED.match(sql)) and table[1] in _ERASABLE:
            # The planner's statistics would keep samples of values, out of an erasure's reach.
            self.run(f"ALTER TABLE {table[1]} ALTER {_ERASABLE[table[1]]} SET STATISTICS 0")
        if sql == "COMMIT":
            # PostgreSQL answers so, with no error, if a statement of the transaction had failed.
            if cursor.statusmessage != "COMMIT":
                raise StorageFailure(f"{self._database.name} rolled the transaction back")
            self._opened = self._opened or self._connection.execute(_OPENED).fetchall()[0][0]
        return cursor

    def _send(self, sql: str, params: Params) -> psycopg.Cursor[Any]:
        try:
            return _execute(self._connection, sql, params)
        except psycopg.Error:
            if self._in_transaction or not self._connection.closed or self._closed.is_set():
                raise
        self._reconnect()
        return _execute(self._connection, sql, params)

    def run_many(self, sql: str, rows: Iterable[Params]) -> None:
        with self._database.translating(), self._connection.cursor() as cursor:
            cursor.executemany(_dialect(sql).encode(), rows)

    def _reconnect(self) -> None:
        name = self._database.name
        if not self._fenced:
            try:
                connection = self._locked()
            except StoreBusy:
                # It may be this peer's own old connection, which the server has yet to miss.
                if self._is_last_opener(self._database.connect(), keep=False):
                    raise DatabaseAway(f"{name} has not yet freed the writer's lock") from None
            else:
                if self._is_last_opener(connection, keep=True):
                    self._connection = connection
                    self.connections += 1
                    return
        self._fenced = True
        raise Fenced(f"another peer has taken over {name}")

    def _is_last_opener(self, connection: Connection, *, keep: bool) -> bool:
        is_last = False
        try:
            # As a write, it also waits until a replica has any commit whose answer was lost.
            sql = "UPDATE meta SET value = value WHERE name = 'opened' RETURNING value"
            is_last = connection.execute(sql if keep else _OPENED).fetchall() == [(self._opened,)]
        finally:
            if not (keep and is_last):
                connection.close()
        return is_last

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
