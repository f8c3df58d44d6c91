"""Work that waits, as marks and counts, so that neither a queue's head nor its depth is a scan.

A node has a mark for the whole partition, for each prefix of its lineage, and for its run alone.
For filters, it also has one for each mix of its place, kind, zone, name and actor.
"""

from __future__ import annotations

from collections.abc import Iterator
from heapq import merge
from itertools import islice, pairwise, product

from fednode.store.sql.database import Session
from fednode.store.tables import facets
from fednode.store.tables.counts import Counts
from fednode.store.tables.filing import (
    bounds_of,
    marked_after,
    name_at,
    prefixes_below,
)
from fednode.v1 import node_pb2 as pb

WAITING, QUEUED, CLAIMED = ROLES = ("waiting", "queued", "claimed")
# Before any of those roles: the marks of each mix. Two mixes may share a name, as in facets.py.
BY_TRAITS = "traits "
# Queued, and not lapsed by an erasure or by the answer to its delegation. These have no count.
CLAIMABLE = "claimable"
# The same, under a delegation that expires. No node says when it has, so such a step is marked in
# blocks of the log: its position, less so many low bits. The latest to expire is first in each,
# and one row then tells that a whole block has expired.
EXPIRING = "expiring"
# Before either role: a second mark, for a step from before the last restore or recovery whose run
# has been released since. The other steps from before it are then never read.
RELEASED = "released "
_BLOCK_BITS = (24, 20, 16, 12, 8, 4, 0)
_NEVER = 2**64

# By run and position, a refusal that has an approval and may still be retried.
UNUSED = "approved-unused"
# These two are kept only under a policy with terms for approvals, and do not follow from headers.
# By time, a refusal one of whose approvals expires then. It may have been settled since.
NEXT_EXPIRY = "next-expiry"
# By an approval's position and a length of time, that the peer has seen it grow that old.
OUTLIVED = "outlived"
OF_APPROVALS = (UNUSED, NEXT_EXPIRY, OUTLIVED)
# By a refusal's position, a repeat of its step that was admitted without its approvals. Only the
# proposal said so, and no header does.
OVERTAKEN = "overtaken"

# Queued steps are also counted by their times, in microseconds, less so many low bits. Any period
# is then a few short ranges. No time has 64 bits, so the first range starts at 0.
_DROPPED_BITS = (64, 36, 28, 20, 12, 0)


def only_run(lineage: str) -> str:
    return f"{lineage}/"


def mark_names(partition: str, lineage: str, position: int) -> list[str]:
    """The run's own comes first."""
    return [name_at(place, position) for place in _places(partition, lineage)]


def trait_names(core: pb.Core, position: int) -> list[str]:
    above = prefixes_below(core.partition, core.lineage.rpartition("/")[0])
    places = facets.EVERYWHERE, core.lineage, *map(facets.below, above)
    traits = facets.Traits(core.kind, core.zone, core.name, core.actor)
    return sorted({name_at(mix_of(*one), position) for one in product(places, traits.filed_as())})


def mix_of(place: str, traits: tuple[str, ...]) -> str:
    return f"{facets.facet(place, traits) % 2**64:016x}"


def claimable_marks(
    partition: str, lineage: str, position: int, expires: int, sort: str = ""
) -> list[tuple[str, str]]:
    """Each one's role and name. `expires` is 0 for never. `sort` may be `RELEASED`."""
    if not expires:
        return [(sort + CLAIMABLE, name) for name in mark_names(partition, lineage, position)]
    order = f"{_NEVER - expires:016x} {position:x}"
    return [
        (sort + EXPIRING, f"{name_at(_level(place, bits), position >> bits)} {order}")
        for place in _places(partition, lineage)
        for bits in _BLOCK_BITS
    ]


def count_names(role: str, time: int) -> Iterator[str]:
    yield role
    if role == QUEUED:
        yield from (_period(bits, time >> bits) for bits in _DROPPED_BITS[1:])


def unused_name(lineage: str, position: int) -> str:
    return name_at(only_run(lineage), position)


def expiry_name(time: int, position: int) -> str:
    return f"{time:016x} {position:x}"


class Backlog:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._counts = Counts(session)

    def after(self, role: str, place: str, position: int, limit: int) -> list[int]:
        return marked_after(self._session, role, place, position, limit)

    def claimable(self, place: str, now: int, gap: int, position: int, limit: int) -> list[int]:
        """Up to the position `gap`, only those that have been released."""
        found = self._claimable(RELEASED, place, now, position, limit) if position < gap else []
        if len(found) < limit:
            found += self._claimable("", place, now, max(position, gap), limit - len(found))
        return found

    def _claimable(self, sort: str, place: str, now: int, position: int, limit: int) -> list[int]:
        lasting = self.after(sort + CLAIMABLE, place, position, limit)
        unexpired = self._unexpired(sort + EXPIRING, place, now, _BLOCK_BITS, position + 1)
        return list(islice(merge(lasting, unexpired), limit))

    def _unexpired(
        self,
        role: str,
        place: str,
        now: int,
        levels: tuple[int, ...],
        start: int,
        stop: int | None = None,
    ) -> Iterator[int]:
        """Positions, rising. It looks only into the blocks that hold one."""
        sql = (
            "SELECT name, position FROM marks WHERE role = ? AND name >= ? AND name < ? "
            "ORDER BY name LIMIT 1"
        )
        bits, level = levels[0], _level(place, levels[0])
        end = bounds_of(level)[1] if stop is None else name_at(level, stop >> bits)
        while row := self._session.one(sql, (role, name_at(level, start >> bits), end)):
            name, position = row
            first = position >> bits << bits
            following = first + (1 << bits)
            if _NEVER - int(name.split()[-2], 16) >= now:
                if bits:
                    within = max(start, first), following
                    yield from self._unexpired(role, place, now, levels[1:], *within)
                else:
                    yield position
            start = following

    def expiries(self, until: int, limit: int) -> list[tuple[str, int]]:
        """The names and positions of the earliest marks of `NEXT_EXPIRY`."""
        sql = "SELECT name, position FROM marks WHERE role = ? AND name < ? ORDER BY name LIMIT ?"
        rows = self._session.all(sql, (NEXT_EXPIRY, f"{until + 1:016x}", limit))
        return [(name, position) for name, position in rows]

    def unused_after(self, name: str, limit: int) -> list[tuple[str, int]]:
        sql = "SELECT name, position FROM marks WHERE role = ? AND name > ? ORDER BY name LIMIT ?"
        return [(row[0], row[1]) for row in self._session.all(sql, (UNUSED, name, limit))]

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


def _places(partition: str, lineage: str) -> tuple[str, ...]:
    return only_run(lineage), "", *prefixes_below(partition, lineage)


def _level(place: str, bits: int) -> str:
    return f"{place} {bits:02}"


def _period(bits: int, number: int) -> str:
    return f"{QUEUED} {bits:02} {number:016x}"
