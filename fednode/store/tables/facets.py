"""Which kinds, zones and seconds occur in each full block of the log.

It stands in for three indexes, which would cost every commit three more pages. A query reads the
blocks that hold what it asks for, and the last one, which is not yet full.
"""

from __future__ import annotations

from collections.abc import Iterable

from fednode.store.sql.database import Session

BLOCK = 64

_SECOND = 1_000_000


def kind_facet(kind: str) -> str:
    return f"kind {kind}"


def zone_facet(zone: str) -> str:
    return f"zone {zone}"


def time_facet(time: int) -> str:
    return f"time {time // _SECOND:014}"


def facets_of(session: Session, block: int) -> set[str]:
    rows = session.all(
        f"SELECT DISTINCT kind, zone, time / {_SECOND} FROM nodes "
        "WHERE position >= ? AND position < ?",
        (block * BLOCK, (block + 1) * BLOCK),
    )
    return {
        facet
        for kind, zone, second in rows
        for facet in (kind_facet(kind), zone_facet(zone), time_facet(second * _SECOND))
    }


def spans_of(blocks: Iterable[int]) -> list[tuple[int, int]]:
    """The stretches of the log that some rising, full blocks cover."""
    spans: list[tuple[int, int]] = []
    for start in (block * BLOCK for block in blocks):
        joins = spans and spans[-1][1] == start
        spans.append((spans.pop()[0] if joins else start, start + BLOCK))
    return spans


def blocks_with(session: Session, facet: str, first: int, limit: int) -> list[int]:
    sql = "SELECT block FROM facets WHERE facet = ? AND block >= ? ORDER BY block LIMIT ?"
    return [row[0] for row in session.all(sql, (facet, first, limit))]


def blocks_between(session: Session, low: str, high: str, most: int) -> list[int] | None:
    """None if that takes more than `most` rows. A clock may go back, so they are in no order."""
    sql = "SELECT block FROM facets WHERE facet >= ? AND facet <= ? LIMIT ?"
    rows = session.all(sql, (low, high, most + 1))
    return None if len(rows) > most else sorted({row[0] for row in rows})
