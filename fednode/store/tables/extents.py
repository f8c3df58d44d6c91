"""Where each body lies that is not in the database, and the bytes that must still be destroyed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fednode.store.sql.database import Session, placeholders

# The first folder of an object's name says which location holds it.
BODIES = "bodies/"
PACKS = "packs/"


class Extent(NamedTuple):
    object: str
    start: int
    length: int


def top_of(name: str) -> str:
    return PACKS if name.startswith(PACKS) else BODIES


def announcement(name: str) -> Extent:
    """The discard that stands for an object from before it is written until a node points at it."""
    return Extent(name, 0, 0)


class Extents:
    def __init__(self, session: Session) -> None:
        self._session = session

    def of(self, position: int) -> Extent | None:
        sql = "SELECT object, start, length FROM extents WHERE position = ?"
        row = self._session.one(sql, (position,))
        return None if row is None else Extent(*row)

    def add(self, position: int, extent: Extent) -> None:
        self._session.run("INSERT INTO extents VALUES (?, ?, ?, ?)", (position, *extent))
        if not extent.start:
            self.forget([announcement(extent.object)])

    def rename(self, old: str, new: str) -> None:
        self._session.run("UPDATE extents SET object = ? WHERE object = ?", (new, old))
        self.forget([announcement(new)])

    def remove(self, position: int) -> None:
        if (extent := self.of(position)) is not None:
            self._session.run("DELETE FROM extents WHERE position = ?", (position,))
            self.discard(extent)

    def discard(self, extent: Extent) -> None:
        """Its bytes will be destroyed, unless a node points at them by then."""
        self._session.run("INSERT INTO discards VALUES (?, ?, ?) ON CONFLICT DO NOTHING", extent)

    def discarded(self) -> list[Extent]:
        return [Extent(*row) for row in self._session.all("SELECT * FROM discards")]

    def forget(self, discarded: Sequence[Extent]) -> None:
        sql = "DELETE FROM discards WHERE object = ? AND start = ? AND length = ?"
        self._session.run_many(sql, discarded)

    def starts_in(self, name: str) -> set[int]:
        rows = self._session.all("SELECT start FROM extents WHERE object = ?", (name,))
        return {row[0] for row in rows}

    def objects(self) -> list[str]:
        return [row[0] for row in self._session.all("SELECT DISTINCT object FROM extents")]

    def any_under(self, top: str) -> bool:
        sql = "SELECT 1 FROM extents WHERE object > ? AND object < ? LIMIT 1"
        return self._session.one(sql, (top, top + "~")) is not None

    def not_cold(self, positions: Sequence[int]) -> set[int]:
        marks = placeholders(len(positions))
        rows = self._session.all(
            f"SELECT position, object FROM extents WHERE position IN ({marks})", positions
        )
        return set(positions) - {position for position, name in rows if name.startswith(PACKS)}
