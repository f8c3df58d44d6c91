"""This log's past anchors, with their first cosignatures, which say when each census existed."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

from fednode.errors import BadProof, Untrusted
from fednode.graph import kinds
from fednode.graph.names import own_lineage
from fednode.partition.partition import Partition
from fednode.proof.periods import Bounds, Dates, dates_of
from fednode.store.tables import Tables, Transaction
from fednode.tlog.merkle import consistency_proof
from fednode.trust.heads import VerifiedHead

# How many censuses in a row may lack a quorum before a period is widened to the whole log.
_MOST_TRIED = 10_000


def keep(transaction: Transaction, anchor: VerifiedHead) -> None:
    """For an anchor with a quorum. Later cosignatures would say less about its age."""
    key = _key(anchor.origin, anchor.size)
    if transaction.meta.get(key) is None:
        transaction.meta.set(key, anchor.vouched_note.to_bytes().decode())


def _key(origin: str, size: int) -> str:
    return f"anchor {origin} {size}"


class DatedAnchors:
    """Those up to `anchor`, in its generation."""

    def __init__(self, partition: Partition, anchor: VerifiedHead) -> None:
        self._partition = partition
        self._anchor = anchor
        self._lineage = own_lineage(partition.prefix, kinds.CENSUS)
        with partition.store.reading() as tables:
            self._last = tables.nodes.at(anchor.size - 1).header.core

    def opening(self, after: int) -> VerifiedHead | None:
        """The last that existed by then."""
        with self._partition.store.reading() as tables:
            kept = self._kept(tables, range(self._first_from(tables, after) - 1, -1, -1))
            return next((head for head, dates in kept if dates.opens(Bounds(after))), None)

    def closing(self, before: int, least_size: int = 0) -> VerifiedHead | None:
        """The first that was made from then on, and that is no smaller than `least_size`."""
        with self._partition.store.reading() as tables:
            first = self._first_from(tables, before, least_size)
            kept = self._kept(tables, range(first, self._last.seq))
            return next((head for head, dates in kept if dates.closes(Bounds(None, before))), None)

    def anchor_ends(self, period: Bounds) -> bool:
        dates = self._dates(self._anchor, self._last.time)
        return dates is not None and dates.closes(period)

    def _first_from(self, tables: Tables, time: int, size: int = 0) -> int:
        def is_late(seq: int) -> bool:
            position, header = tables.nodes.by_seq(self._lineage, seq)
            return header.core.time >= time and position + 1 >= size

        return bisect_left(range(self._last.seq + 1), True, key=is_late)

    def _kept(self, tables: Tables, seqs: range) -> Iterator[tuple[VerifiedHead, Dates]]:
        anchor, federation = self._anchor, self._partition.federation
        for seq in seqs[:_MOST_TRIED]:
            position, census = tables.nodes.by_seq(self._lineage, seq)
            if (note := tables.meta.get(_key(anchor.origin, position + 1))) is None:
                continue
            proof = consistency_proof(position + 1, anchor.size, tables.tree.reader())
            try:
                head = federation.check_head(note.encode(), later=anchor, proof=proof)
            except (BadProof, Untrusted):
                # Skipping one only widens the period.
                continue
            if dates := self._dates(head, census.core.time):
                yield head, dates

    def _dates(self, head: VerifiedHead, census_time: int) -> Dates | None:
        return dates_of(head, census_time, has_witnesses=bool(head.quorum or self._anchor.quorum))
