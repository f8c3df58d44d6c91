"""What the peer needs of a PostgreSQL session, whatever the server's or the role's defaults.

A value set for the session outranks those, and any later reload. What only a superuser may set is
checked instead, as each of the writer's transactions begins.
"""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import psycopg

from fednode.errors import StorageFailure

Connection = psycopg.Connection[Any]

# Names the writer whose session this is. Any role may set a name with a dot.
_WRITER = "fednode.writer"
_ANYONES = {
    # A backup, a check or an erasure takes as long as the store is large.
    "transaction_timeout": "0",
    "lock_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "default_transaction_isolation": "read committed",
    "default_transaction_deferrable": "off",
    "exit_on_error": "off",
    # Each of these would put a statement's values in the server's log.
    "log_parameter_max_length_on_error": "0",
    "debug_print_parse": "off",
    "debug_print_rewritten": "off",
    "debug_print_plan": "off",
}
# Values are always sent as parameters, so the server may still log every statement.
_SUPERUSERS = {
    "log_parameter_max_length": "0",
    "auto_explain.log_parameter_max_length": "0",
    "auto_explain.log_verbose": "off",
    "pgaudit.log_parameter": "off",
    # An error's detail may quote a row, though only for a constraint that someone has added.
    "log_error_verbosity": "terse",
}
# What has the server log a statement, and the values under which it logs none that has parameters.
_STATEMENT_LOGS = {
    "log_statement": ("none", "ddl"),
    "log_min_duration_statement": ("-1",),
    "log_min_duration_sample": ("-1",),
    "log_transaction_sample_rate": ("0",),
}
_PLAN_LOG = "auto_explain.log_min_duration"
_WATCHED = [*_SUPERUSERS, *_STATEMENT_LOGS, _PLAN_LOG]
# It is far cheaper than pg_settings.
_GLANCE = "SELECT " + ", ".join(f"current_setting('{one}', true)" for one in [_WRITER, *_WATCHED])
_READ_ONLY = "default_transaction_read_only"
_SESSION_MODE = "Connect to PostgreSQL directly, or set `pool_mode = session` for this database."

_log = logging.getLogger(__name__)


def configure(connection: Connection) -> None:
    """For every session."""
    pairs = ", ".join(f"('{name}', '{value}')" for name, value in _ANYONES.items())
    connection.execute(
        f"SET statement_timeout = 0; SET {_WRITER} = ''; "
        f"SELECT set_config(name, value, false) FROM (VALUES {pairs}) AS wanted (name, value) "
        "WHERE current_setting(name, true) IS NOT NULL".encode(),
        prepare=False,
    )


class SessionGuard:
    """Readies a session for the writer, and refuses one that is, or becomes, unfit for it."""

    def __init__(self, name: str, connection: Connection, connect: Callable[[], Connection]):
        self._name, self._connection = name, connection
        if not _is_own_session(connection, connect):
            raise StorageFailure(
                f"{name} is reached through a pooler that shares sessions, "
                "so the writer's lock would keep no other peer out",
                remedy=_SESSION_MODE,
            )
        self._allow_writes()
        self._set_what_this_role_may()
        self._token = secrets.token_hex(16)
        connection.execute("SELECT set_config(%s, %s, false)", (_WRITER, self._token))
        self._seen = connection.execute(_GLANCE.encode()).fetchall()[0]
        self._check_logs()

    def check(self, *, begin: bool) -> psycopg.Cursor[Any]:
        """In the round trip that begins a transaction, so that what it sees holds for that one."""
        connection = self._connection
        cursor = connection.execute(f"{'BEGIN; ' * begin}{_GLANCE}".encode(), prepare=False)
        cursor.nextset()
        now = cursor.fetchall()[0]
        if now == self._seen:
            return cursor
        try:
            if now[0] != self._token:
                raise StorageFailure(
                    f"the writer no longer has its own session of {self._name}",
                    remedy=_SESSION_MODE,
                )
            self._check_logs()
        except StorageFailure as error:
            _log.error("%s. %s", error, error.remedy)
            # The remedy takes effect in a new session.
            with connection.lock:
                connection.close()
            raise
        self._seen = now
        return cursor

    def _allow_writes(self) -> None:
        """On a whole server or database, it is how a switchover shuts the old primary."""
        sql = "SELECT setting, source FROM pg_settings WHERE name = %s"
        value, source = self._connection.execute(sql, (_READ_ONLY,)).fetchall()[0]
        if value == "on" and source in ("user", "database user"):
            self._connection.execute("SELECT set_config(%s, 'off', false)", (_READ_ONLY,))
        elif value == "on":
            raise StorageFailure(
                f"{self._name} is read-only: {_READ_ONLY} is on",
                remedy="Name the server that takes writes now. If this is it, have a superuser "
                f"run `{self._alter_role(_READ_ONLY, 'off')}`.",
            )

    def _set_what_this_role_may(self) -> None:
        may = "current_setting('is_superuser')::bool"
        if self._connection.info.server_version >= 150000:
            may = "has_parameter_privilege(name, 'SET')"
        self._connection.execute(
            "SELECT set_config(name, value, false) FROM pg_settings "
            "JOIN unnest(%s::text[], %s::text[]) AS wanted (name, value) USING (name) "
            f"WHERE {may}".encode(),
            (list(_SUPERUSERS), list(_SUPERUSERS.values())),
        )

    def _check_logs(self) -> None:
        # Unlike current_setting, it lists a module's settings only if that module is loaded.
        sql = "SELECT name, setting FROM pg_settings WHERE name = ANY(%s)"
        settings = dict(self._connection.execute(sql, (_WATCHED,)).fetchall())
        if leaks := list(_leaks(settings)):
            causes = ", ".join(dict.fromkeys(f"{cause} is {settings[cause]}" for cause, _ in leaks))
            cures = "; ".join(
                self._alter_role(cure, _SUPERUSERS[cure])
                for cure in dict.fromkeys(leak.cure for leak in leaks)
            )
            raise StorageFailure(
                f"{self._name} would write field values to its log, where no erasure reaches: "
                f"{causes}",
                remedy=f"Have a superuser run `{cures}`. The server then logs no values for it.",
            )

    def _alter_role(self, setting: str, value: str) -> str:
        sql = "SELECT quote_ident(session_user), quote_ident(current_database())"
        role, database = self._connection.execute(sql).fetchall()[0]
        return f"ALTER ROLE {role} IN DATABASE {database} SET {setting} = {value}"


class _Leak(NamedTuple):
    cause: str
    # The setting that keeps values out of that log.
    cure: str


def _leaks(settings: Mapping[str, str]) -> Iterator[_Leak]:
    possible = [
        _Leak(name, "log_parameter_max_length")
        for name, harmless in _STATEMENT_LOGS.items()
        if settings[name] not in harmless
    ]
    if settings.get(_PLAN_LOG, "-1") != "-1":
        possible += [_Leak(_PLAN_LOG, one) for one in _SUPERUSERS if one.startswith("auto_explain")]
    possible.append(_Leak("pgaudit.log_parameter", "pgaudit.log_parameter"))
    for leak in possible:
        if leak.cure in settings and settings[leak.cure] != _SUPERUSERS[leak.cure]:
            yield leak


def _is_own_session(connection: Connection, connect: Callable[[], Connection]) -> bool:
    """Before the lock is taken, which a shared session would keep for whoever came next."""

    def process(of: Connection) -> int:
        return int(of.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0])

    # A pooler makes up the number that it gives on connecting.
    if process(connection) == connection.info.backend_pid:
        return True
    with closing(connect()) as other:
        # A pooler that lends its last-used session gives both the same. One that rotates does not
        # give either the same twice.
        seen = {(one is other, process(one)) for one in [connection, connection, other, other] * 2}
    return len(seen) == len({number for _, number in seen}) == 2
