"""Marks that file a node under a lineage, and sort there in the order of the log."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.store.sql.database import Session


def prefixes_below(partition: str, lineage: str) -> Iterator[str]:
    """The lineage itself first, and not the partition, which holds everything."""
    while len(lineage) > len(partition):
        yield lineage
        lineage = lineage.rpartition("/")[0]


def name_at(place: str, position: int) -> str:
    return f"{place} {position:013x}"


def bounds_of(place: str) -> tuple[str, str]:
    """No lineage holds a space, and "!" is the next character."""
    return f"{place} ", f"{place}!"


def marked_at(session: Session, role: str, place: str) -> list[int]:
    sql = "SELECT position FROM marks WHERE role = ? AND name >= ? AND name < ?"
    return [row[0] for row in session.all(sql, (role, *bounds_of(place)))]


def marked_after(session: Session, role: str, place: str, position: int, limit: int) -> list[int]:
    sql = (
        "SELECT position FROM marks WHERE role = ? AND name >= ? AND name < ? ORDER BY name LIMIT ?"
    )
    rows = session.all(sql, (role, name_at(place, position + 1), bounds_of(place)[1], limit))
    return [row[0] for row in rows]
