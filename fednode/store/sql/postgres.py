"""PostgreSQL, with one writer among the peers that share it."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg_pool import ConnectionPool

from fednode.errors import (
    DatabaseAway,
    InvalidInput,
    StorageFailure,
)
from fednode.processes import in_children, let_go
from fednode.store.sql.database import BetweenCommits, Files, Session
from fednode.store.sql.postgres_files import PostgresFiles
from fednode.store.sql.postgres_indexes import index_faults
from fednode.store.sql.postgres_sessions import (
    REMEDY,
    Connection,
    ReaderSession,
    SnapshotSession,
    WriterSession,
)
from fednode.store.sql.postgres_settings import configure

_READERS = 8
_PATIENCE_SECONDS = 10
_MISCONFIGURED = re.compile("FATAL: .*(does not exist|authentication failed|no pg_hba.conf entry)")
# The peer's own settings are the likely cause, but one server of several may be, so it is retried.
_REMEDIES = {
    "certificate|SSL was required": "Check `sslmode` in the store's URL, and name the root of the "
    "server's certificate in `sslrootcert` or PGSSLROOTCERT.",
    "no password supplied": "Give the password in ~/.pgpass, PGPASSWORD or the store's URL.",
}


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
        if "," in str(given.get("host", "")):
            # libpq would take the first that answers, which may be a replica.
            defaults["target_session_attrs"] = "read-write"
        self._conninfo = make_conninfo("", **(defaults | given))
        self.name = (
            f"the database {given.get('dbname', '')!r:.70} at {given.get('host', 'localhost')}"
        )
        self.lease = lease
        self._pool: ConnectionPool[Connection] | None = None
        self._lock = threading.Lock()

    def writer(self) -> Session:
        return WriterSession(self)

    def reader(self) -> Session:
        """It holds a connection only for a statement, so any number of threads can have one."""
        with self._lock:
            self._pool = self._pool or ConnectionPool(
                self._conninfo,
                kwargs={"autocommit": True},
                configure=configure,
                min_size=1,
                max_size=_READERS,
                timeout=_PATIENCE_SECONDS / 2,
                reconnect_timeout=_PATIENCE_SECONDS / 2,
                open=True,
            )
            return ReaderSession(self, self._pool)

    def snapshot(self) -> Session:
        return SnapshotSession(self)

    def exists(self) -> bool:
        with closing(self.snapshot()) as session:
            return session.all("SELECT to_regclass('meta')")[0][0] is not None

    def faults(self, session: Session) -> list[str]:
        return index_faults(session)

    def files(self, between_commits: BetweenCommits) -> Files:
        return PostgresFiles()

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
            connection = psycopg.connect(self._conninfo, autocommit=True)
            configure(connection)
        # A child's copy of the socket would keep the writer's lock after this process has died.
        in_children(connection, lambda copy: None if copy.closed else let_go(copy.fileno()))
        return connection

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
                remedies = (text for sign, text in _REMEDIES.items() if re.search(sign, cause))
                remedy = next(remedies, DatabaseAway.remedy)
                raise DatabaseAway(f"{self.name}: {cause}", remedy=remedy) from error
            raise StorageFailure(f"{self.name}: {cause}", remedy=REMEDY) from error
