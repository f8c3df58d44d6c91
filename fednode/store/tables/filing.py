"""Marks that file a node under a lineage, and sort there in the order of the log."""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import sha256

from fednode.store.sql.database import Session

# By place and label, the newest node that gained the label. An index has them in the log's order.
GAIN = "label-gain"
INDEX_GAINS = (
    f"CREATE INDEX marks_of_gains ON marks (substr(name, 1, 32), position) WHERE role = '{GAIN}'"
)
MARKED_BETWEEN = (
    "SELECT position FROM marks WHERE role = ? AND name >= ? AND name < ? ORDER BY name LIMIT ?"
)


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


def gain_name(place: str, label: str) -> str:
    return text_digest(place) + text_digest(label)


def gains_after(session: Session, place: str, position: int, limit: int) -> list[int]:
    sql = (
        f"SELECT DISTINCT position FROM marks WHERE role = '{GAIN}' "
        "AND substr(name, 1, 32) = ? AND position > ? ORDER BY position LIMIT ?"
    )
    return [row[0] for row in session.all(sql, (text_digest(place), position, limit))]


def text_digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]


def marked_at(session: Session, role: str, place: str) -> list[int]:
    sql = "SELECT position FROM marks WHERE role = ? AND name >= ? AND name < ?"
    return [row[0] for row in session.all(sql, (role, *bounds_of(place)))]


def marked_after(session: Session, role: str, place: str, position: int, limit: int) -> list[int]:
    names = name_at(place, position + 1), bounds_of(place)[1]
    return [row[0] for row in session.all(MARKED_BETWEEN, (role, *names, limit))]
