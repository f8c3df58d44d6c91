"""Work that waits, as marks and counts, so that neither a queue's head nor its depth is a scan.

A node has a mark for the whole partition, for each prefix of its lineage, and for its run alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from fednode.store.sql.database import Session
from fednode.store.tables.counts import Counts
from fednode.store.tables.filing import marked_after, name_at, prefixes_below

WAITING, QUEUED, CLAIMED = ROLES = ("waiting", "queued", "claimed")
# Queued, and not lapsed by an erasure or by the answer to its delegation. These have no count.
CLAIMABLE = "claimable"

# Queued steps are also counted by their times, in microseconds, less so many low bits. Any period
# is then a few short ranges. No time has 64 bits, so the first range starts at 0.
_DROPPED_BITS = (64, 36, 28, 20, 12, 0)


def only_run(lineage: str) -> str:
    return f"{lineage}/"


def mark_names(partition: str, lineage: str, position: int) -> list[str]:
    """The run's own comes first."""
    places = (only_run(lineage), "", *prefixes_below(partition, lineage))
    return [name_at(place, position) for place in places]


def count_names(role: str, time: int) -> Iterator[str]:
    yield role
    if role == QUEUED:
        yield from (_period(bits, time >> bits) for bits in _DROPPED_BITS[1:])


class Backlog:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._counts = Counts(session)

    def after(self, role: str, place: str, position: int, limit: int) -> list[int]:
        return marked_after(self._session, role, place, position, limit)

    def depth(self, role: str) -> int:
        return self._counts.get(role)

    def queued_before(self, time: int) -> int:
        time = max(time, 0)
        return sum(
            self._counts.between(
                _period(bits, time >> wider << (wider - bits)), _period(bits, time >> bits)
            )
            for wider, bits in pairwise(_DROPPED_BITS)
        )


def _period(bits: int, number: int) -> str:
    return f"{QUEUED} {bits:02} {number:016x}"
