"""Which kinds, zones and seconds occur in each full block of the log.

It stands in for three indexes, which would cost every commit three more pages. A query reads the
blocks that hold what it asks for, and the last one, which is not yet full.
"""

from __future__ import annotations

from fednode.store.database import Session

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


def spans_with(session: Session, low: str, high: str, size: int) -> list[tuple[int, int]]:
    """The stretches of the first `size` entries that may hold a facet from `low` to `high`."""
    sql = "SELECT DISTINCT block FROM facets WHERE facet >= ? AND facet <= ?"
    blocks = {row[0] for row in session.all(sql, (low, high))} | {size // BLOCK}
    spans: list[tuple[int, int]] = []
    for start in sorted(block * BLOCK for block in blocks if block * BLOCK < size):
        joins = spans and spans[-1][1] == start
        spans.append((spans.pop()[0] if joins else start, min(start + BLOCK, size)))
    return spans
