"""Totals that would otherwise take a scan. A name with no row counts as 0."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from fednode.store.sql.batching import Batching
from fednode.store.sql.database import Session

if TYPE_CHECKING:
    from fednode.store.tables.nodes import NodeEntry

MARK = (
    "INSERT INTO marks VALUES (?, ?, ?) "
    "ON CONFLICT (role, name) DO UPDATE SET position = excluded.position"
)


def delegations_from(step: int) -> str:
    """Those that name the step or its outcome as a parent."""
    return f"delegations {step}"


class Counts:
    def __init__(self, session: Session) -> None:
        self._session = session

    def get(self, name: str) -> int:
        row = self._session.one("SELECT total FROM counts WHERE name = ?", (name,))
        return 0 if row is None else int(row[0])

    def between(self, low: str, high: str) -> int:
        sql = "SELECT sum(total) FROM counts WHERE name >= ? AND name < ?"
        return int(self._session.all(sql, (low, high))[0][0] or 0)


def add_counts(session: Session, changes: Counter[str]) -> None:
    session.run_many(
        "INSERT INTO counts VALUES (?, ?) "
        "ON CONFLICT (name) DO UPDATE SET total = counts.total + excluded.total",
        [(name, change) for name, change in changes.items() if change],
    )
    session.run_many(
        "DELETE FROM counts WHERE name = ? AND total = 0",
        [(name,) for name, change in changes.items() if change < 0],
    )


class Counting(Batching):
    """It writes each count, and each sum's mark, once for a whole job, when that ends.

    In PostgreSQL, each update of a row costs as much as all its earlier ones in that transaction.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.unwritten: Counter[str] = Counter()
        self.unwritten_marks: dict[tuple[str, str], NodeEntry] = {}

    def _settled(self) -> Session:
        if self.unwritten:
            add_counts(self, self.unwritten)
            self.unwritten.clear()
        for slot, entry in self.unwritten_marks.items():
            self.insert(MARK, (*slot, entry.position))
        self.unwritten_marks.clear()
        return super()._settled()

    def _forget(self) -> None:
        self.unwritten.clear()
        self.unwritten_marks.clear()
        super()._forget()
