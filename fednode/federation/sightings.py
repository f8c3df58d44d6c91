"""When this peer first saw each other log beyond each size.

Invariant: a cosignature is dated no later than the first sight of a larger head. Refusing it would
starve a busy owner, whose exchanges run ahead of its anchors. Forgetting only makes a date earlier.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from fednode.graph.times import SECOND
from fednode.store.heads import Sighting
from fednode.store.store import Store
from fednode.store.tables import Tables, Transaction
from fednode.tlog.merkle import MAX_SIZE
from fednode.tlog.note import VerifierKey
from fednode.trust.heads import VerifiedHead

# The size of a log that has a later generation, which is beyond all of its heads.
ENDED = MAX_SIZE

_MOST_KEPT = 32


class Sightings:
    def __init__(self, store: Store, clock: Callable[[], int]) -> None:
        self._store = store
        self._clock = clock

    def see(self, origin: str, size: int, key_id: bytes) -> None:
        if not self._read_beyond(origin, size - 1):
            self._store.write(lambda transaction: self.add(transaction, origin, size, key_id))

    def see_head(self, head: VerifiedHead, transaction: Transaction | None = None) -> None:
        """With the transaction that stores the head, it costs no sync of its own."""
        key_id = next(line.key_id for line in head.vouched_note.lines if line.name == head.origin)
        if transaction is None:
            self.see(head.origin, head.size, key_id)
        else:
            self.add(transaction, head.origin, head.size, key_id)

    def date_for(self, origin: str, size: int) -> int | None:
        """The time to put in a cosignature, or None if no time is known to be true."""
        now = self._now()
        later = self._read_beyond(origin, size)
        if not all(one.is_first_sight for one in later):
            return None
        return min([now, *(one.seconds for one in later)])

    def seconds_beyond(self, origin: str, size: int) -> int:
        """For how long the log has been known to be larger than that."""
        now = self._now()
        return max([0, *(now - one.seconds for one in self._read_beyond(origin, size))])

    def forget_below(self, transaction: Transaction, origin: str, size: int) -> None:
        """For a size that is cosigned, since no smaller one will be."""
        transaction.heads.put_sightings(origin, _beyond(transaction, origin, size - 1))

    def align(self, origin: str, size: int, keys: Iterable[VerifierKey]) -> None:
        """Given the largest head that still stands, and the keys that now speak for the log.

        A retired key's word goes no further than that, or its thief could stop the log's clock
        for good. And an earlier release stored heads with no note of when it saw them.
        """
        ids = {key.id.hex() for key in keys}

        def aligned(held: list[Sighting]) -> list[Sighting]:
            kept = [
                one if one.key_id in ids else one._replace(size=min(one.size, size)) for one in held
            ]
            if size > max((one.size for one in kept), default=0):
                kept.append(Sighting(size, self._now(), "", is_first_sight=False))
            return kept

        def save(transaction: Transaction) -> None:
            transaction.heads.put_sightings(origin, aligned(transaction.heads.sightings(origin)))

        with self._store.reading() as tables:
            held = tables.heads.sightings(origin)
        if aligned(held) != held:
            self._store.write(save)

    def add(self, transaction: Transaction, origin: str, size: int, key_id: bytes) -> None:
        held = transaction.heads.sightings(origin)
        if any(one.size >= size for one in held):
            return
        held.append(Sighting(size, self._now(), key_id.hex()))
        if len(held) > 1 and held[-2].is_first_sight and held[-2].seconds == held[-1].seconds:
            del held[-2]
        if len(held) > _MOST_KEPT:
            # The oldest stays apart: it may be the cosigned head, seen long before the others.
            one, other = held[1:3]
            both = one.is_first_sight and other.is_first_sight
            seconds = min(one.seconds, other.seconds)
            held[1:3] = [other._replace(seconds=seconds, is_first_sight=both)]
        transaction.heads.put_sightings(origin, held)

    def _read_beyond(self, origin: str, size: int) -> list[Sighting]:
        with self._store.reading() as tables:
            return _beyond(tables, origin, size)

    def _now(self) -> int:
        return self._clock() // SECOND


def _beyond(tables: Tables, origin: str, size: int) -> list[Sighting]:
    return [one for one in tables.heads.sightings(origin) if one.size > size]
