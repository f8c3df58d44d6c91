"""Holds inserts back until another statement could see them, then sends each table's at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from fednode.store.sql.database import Params, Row, Session


class Batching:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._held: dict[str, list[Params]] = defaultdict(list)

    @property
    def connections(self) -> int:
        return self._session.connections

    def insert(self, sql: str, row: Params) -> None:
        self._held[sql].append(row)

    def run(self, sql: str, params: Params = ()) -> None:
        if sql.startswith("ROLLBACK"):
            self._held.clear()
        self._flushed().run(sql, params)

    def run_many(self, sql: str, rows: Iterable[Params]) -> None:
        self._flushed().run_many(sql, rows)

    def one(self, sql: str, params: Params = ()) -> Row | None:
        return self._flushed().one(sql, params)

    def all(self, sql: str, params: Params = ()) -> list[Row]:
        return self._flushed().all(sql, params)

    def scan(self, sql: str, params: Params = ()) -> AbstractContextManager[Iterator[Row]]:
        return self._flushed().scan(sql, params)

    def check_writer(self) -> None:
        self._session.check_writer()

    def rehearse(self, write: Callable[[], None]) -> None:
        self._session.rehearse(write)

    def close(self) -> None:
        self._session.close()

    def _flushed(self) -> Session:
        # Rows stay held if they fail, so that nothing but a rollback can follow.
        for sql, rows in self._held.items():
            self._session.run_many(sql, rows)
        self._held.clear()
        return self._session
