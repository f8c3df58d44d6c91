"""Holds inserts back until another statement could see them, then sends each table's at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from fednode.store.sql.database import Params, Row, Session, SqlTable


class Batching(Session):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._held: dict[str, list[Params]] = defaultdict(list)

    @property
    def connections(self) -> int:
        return self._session.connections

    def insert(self, sql: str, row: Params) -> None:
        self._held[sql].append(row)

    def run(self, sql: str, params: Params = ()) -> None:
        self._flushed().run(sql, params)

    def run_many(self, sql: str, rows: Iterable[Params]) -> None:
        self._flushed().run_many(sql, rows)

    def one(self, sql: str, params: Params = ()) -> Row | None:
        return self._flushed().one(sql, params)

    def all(self, sql: str, params: Params = ()) -> list[Row]:
        return self._flushed().all(sql, params)

    def scan(self, sql: str, params: Params = ()) -> AbstractContextManager[Iterator[Row]]:
        return self._flushed().scan(sql, params)

    def create_table(self, table: SqlTable, *, exists_ok: bool = False) -> None:
        self._flushed().create_table(table, exists_ok=exists_ok)

    def begin(self) -> None:
        self._flushed().begin()

    def commit(self) -> None:
        self._settled().commit()

    def roll_back(self) -> None:
        self._forget()
        self._session.roll_back()

    def savepoint(self, name: str) -> None:
        self._settled().savepoint(name)

    def roll_back_to(self, name: str) -> None:
        self._forget()
        self._session.roll_back_to(name)

    def release(self, name: str) -> None:
        self._settled().release(name)

    def note_log_entry(self) -> None:
        self._session.note_log_entry()

    def check_writer(self) -> None:
        self._session.check_writer()

    def rehearse(self, write: Callable[[], None]) -> None:
        self._session.rehearse(write)

    def close(self) -> None:
        self._session.close()

    def _settled(self) -> Session:
        """With nothing held back, for a point that a rollback may return to."""
        return self._flushed()

    def _forget(self) -> None:
        self._held.clear()

    def _flushed(self) -> Session:
        # Rows stay held if they fail, so that nothing but a rollback can follow.
        for sql, rows in self._held.items():
            self._session.run_many(sql, rows)
        self._held.clear()
        return self._session
