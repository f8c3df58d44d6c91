"""What a scrub needs of PostgreSQL, which keeps an old row until its table's file is dropped."""

from __future__ import annotations

from fednode.errors import StorageFailure
from fednode.store.sql.database import Session
from fednode.store.sql.postgres_sessions import keep_no_samples

_LOCK_NOT_AVAILABLE = "55P03"
_INDEXES = """SELECT relname::text FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE indrelid = to_regclass(?)"""
_GRANTS = """SELECT privilege_type,
    CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    FROM pg_class, aclexplode(relacl) WHERE oid = to_regclass(?)"""


class PostgresFiles:
    blanks_in_place = False

    def has(self, session: Session, table: str) -> bool:
        return session.all("SELECT to_regclass(?)", (table,))[0][0] is not None

    def make_like(self, session: Session, table: str, name: str) -> None:
        session.run(f"CREATE TABLE {name} (LIKE {table} INCLUDING ALL)")
        keep_no_samples(session, table, name)
        # A role that backs the database up must still be able to.
        for privilege, role in session.all(_GRANTS, (table,)):
            session.run(f"GRANT {privilege} ON {name} TO {role}")

    def try_lock(self, session: Session, table: str) -> bool:
        """A lock that waited would have every later reader queue behind it."""
        session.savepoint("locking")
        try:
            session.run(f"LOCK TABLE {table} NOWAIT")
        except StorageFailure as error:
            if getattr(error.__cause__, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
                raise
            session.roll_back_to("locking")
            return False
        return True

    def rename(self, session: Session, table: str, name: str) -> None:
        session.run(f"ALTER TABLE {table} RENAME TO {name}")
        for (index,) in session.all(_INDEXES, (name,)):
            if index.startswith(table) and index.isidentifier():
                session.run(f"ALTER INDEX {index} RENAME TO {index.replace(table, name, 1)}")

    def clear(self, session: Session, table: str) -> None:
        session.run(f"TRUNCATE {table}")

    def keep_up(self) -> None:
        """The server does its own."""

    def give_back_some(self, session: Session) -> bool:
        return False

    def try_empty_log(self) -> bool:
        """Its write-ahead log is the server's, and out of our reach."""
        return True
