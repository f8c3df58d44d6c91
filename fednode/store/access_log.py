"""Every request that was made with a grant. It is no part of the graph, so reads write no node."""

from __future__ import annotations

from typing import NamedTuple

from fednode.store.database import Session


class Access(NamedTuple):
    time: int
    # The position of the grant's node.
    grant: int
    client: str
    asked: str
    nodes: int
    # Empty if it was served, and otherwise the code of the error.
    error: str


class AccessLog:
    def __init__(self, session: Session) -> None:
        self._session = session

    def add(self, access: Access) -> None:
        number = 1 + (self._session.all("SELECT max(number) FROM accesses")[0][0] or 0)
        self._session.run("INSERT INTO accesses VALUES (?, ?, ?, ?, ?, ?, ?)", (number, *access))

    def after(self, number: int, limit: int) -> list[tuple[int, Access]]:
        sql = "SELECT * FROM accesses WHERE number > ? ORDER BY number LIMIT ?"
        return [(row[0], Access(*row[1:])) for row in self._session.all(sql, (number, limit))]
