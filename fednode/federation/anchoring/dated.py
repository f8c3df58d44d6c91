"""This log's past anchors, with their first cosignatures, which say when each census existed.

Old ones are thinned to the first and the last of each hour, and later of each day. A missing one
only widens a period.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from fednode.errors import BadProof, Untrusted
from fednode.graph.times import SECOND
from fednode.partition.partition import Partition
from fednode.proof.trusted_core.periods import Bounds, Dates, dates_of
from fednode.store.schema import DATED_ANCHOR
from fednode.store.transaction import Tables, Transaction
from fednode.tlog.proving import consistency_proof
from fednode.trust.heads import VerifiedHead

_HOUR = 3600 * SECOND
_DAY = 24 * _HOUR
_ALL_FOR = _DAY
_HOURLY_FOR = 90 * _DAY
# How many anchors in a row may be of no use before a period is widened to the whole log.
_MOST_TRIED = 10_000


class _Row(NamedTuple):
    size: int
    # Of the census, by this peer's clock, so that no witness has a say in what is thinned.
    time: int
    key: str


def keep(transaction: Transaction, anchor: VerifiedHead, previous: VerifiedHead | None) -> None:
    """For an anchor with a quorum. Later cosignatures would say less about its age."""
    time = _time_of(transaction, anchor)
    key = f"{DATED_ANCHOR}{anchor.origin} {anchor.size} {time}"
    if transaction.meta.get(key) is None:
        transaction.meta.set(key, anchor.vouched_note.to_bytes().decode())
        if previous is None or _time_of(transaction, previous) // _HOUR != time // _HOUR:
            _thin(transaction, anchor.origin, time)


def _thin(transaction: Transaction, origin: str, now: int) -> None:
    """An earlier generation's go too, since they enclose no period."""

    def stretch(row: _Row) -> tuple[int, int]:
        age = now - row.time
        if age <= _ALL_FOR:
            return 0, row.size
        length = _HOUR if age <= _HOURLY_FOR else _DAY
        return length, row.time // length

    kept = set()
    for _, group in groupby(_rows(transaction, origin), stretch):
        rows = list(group)
        kept |= {rows[0].key, rows[-1].key}
    for key in transaction.meta.names(DATED_ANCHOR):
        if key not in kept:
            transaction.meta.delete(key)


def _rows(tables: Tables, origin: str) -> list[_Row]:
    prefix = f"{DATED_ANCHOR}{origin} "
    named = ((key, key.removeprefix(prefix).split()) for key in tables.meta.names(prefix))
    return sorted(_Row(int(one[0]), int(one[1]), key) for key, one in named if len(one) == 2)


def _time_of(tables: Tables, anchor: VerifiedHead) -> int:
    return tables.nodes.at(anchor.size - 1).header.core.time


class DatedAnchors:
    """Those up to `anchor`, in its generation."""

    def __init__(self, partition: Partition, anchor: VerifiedHead) -> None:
        self._partition = partition
        self._anchor = anchor
        with partition.store.reading() as tables:
            self._time = _time_of(tables, anchor)
            self._rows = [row for row in _rows(tables, anchor.origin) if row.size <= anchor.size]

    def opening(self, after: int) -> VerifiedHead | None:
        """The last that existed by then."""
        rows = [row for row in reversed(self._rows) if row.time < after]
        with self._partition.store.reading() as tables:
            kept = self._kept(tables, rows)
            return next((head for head, dates in kept if dates.opens(Bounds(after))), None)

    def closing(self, before: int, least_size: int = 0) -> VerifiedHead | None:
        """The first that was made from then on, and that is no smaller than `least_size`."""
        sizes = range(least_size, self._anchor.size)
        rows = [row for row in self._rows if row.time >= before and row.size in sizes]
        with self._partition.store.reading() as tables:
            kept = self._kept(tables, rows)
            return next((head for head, dates in kept if dates.closes(Bounds(None, before))), None)

    def anchor_ends(self, period: Bounds) -> bool:
        dates = self._dates(self._anchor, self._time)
        return dates is not None and dates.closes(period)

    def _kept(self, tables: Tables, rows: Sequence[_Row]) -> Iterator[tuple[VerifiedHead, Dates]]:
        anchor, federation = self._anchor, self._partition.federation
        for row in rows[:_MOST_TRIED]:
            if (note := tables.meta.get(row.key)) is None:
                continue
            proof = consistency_proof(row.size, anchor.size, tables.tree.reader())
            try:
                head = federation.check_head(note.encode(), later=anchor, proof=proof)
            except (BadProof, Untrusted):
                # Skipping one only widens the period.
                continue
            if dates := self._dates(head, row.time):
                yield head, dates

    def _dates(self, head: VerifiedHead, census_time: int) -> Dates | None:
        return dates_of(head, census_time, has_witnesses=bool(head.quorum or self._anchor.quorum))
