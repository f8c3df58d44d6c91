"""When this peer first saw each other log beyond each size.

Invariant: a cosignature's time is true both ways. The tree existed by then, and this peer had seen
no larger head before then. So it is the first sight of a larger head only if that head is proven to
extend the tree, since an owner can sign any size over a made-up root. Refusing whenever there is a
larger head would starve a busy owner, whose exchanges run ahead of its anchors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import combinations

from fednode.graph.times import SECOND
from fednode.store.store import Store
from fednode.store.tables.log import Sighting
from fednode.store.transaction import Tables, Transaction
from fednode.tlog.keys import VerifierKey
from fednode.tlog.merkle import MAX_SIZE
from fednode.tlog.note import Note
from fednode.trust.heads import VerifiedHead

# The size of a log that has a later generation, which is beyond all of its heads.
ENDED = MAX_SIZE

_MOST_KEPT = 32
# These date the anchor that was cosigned last, and one that a witness missed while it was away.
_OLDEST_KEPT = 8


class Sightings:
    """Each log's are kept in the order in which they were made."""

    def __init__(self, store: Store, clock: Callable[[], int]) -> None:
        self._store = store
        self._clock = clock

    def see(
        self,
        origin: str,
        size: int,
        note: Note,
        transaction: Transaction | None = None,
        *,
        is_proven: bool = False,
    ) -> None:
        """`note` holds only the log's lines. With a transaction, it costs no sync of its own."""
        ids = " ".join(line.key_id.hex() for line in note.lines)
        signed = "" if is_proven else note.to_bytes().decode()
        new = Sighting(size, self._now(), ids, is_proven=is_proven, note=signed)

        def seen(held: list[Sighting]) -> list[Sighting]:
            return _with(_proven(held, size, note) if is_proven else held, new)

        self._change(origin, seen, transaction)

    def see_head(
        self, head: VerifiedHead, transaction: Transaction | None = None, *, is_proven: bool = False
    ) -> None:
        lines = tuple(line for line in head.vouched_note.lines if line.name == head.origin)
        note = Note(head.note.text, lines)
        self.see(head.origin, head.size, note, transaction, is_proven=is_proven)

    def bar(self, origin: str, size: int, key: VerifierKey) -> None:
        """For a size that comes with no proof, or no time. It dates nothing."""
        new = Sighting(size, self._now(), key.id.hex(), is_first_sight=False)
        self._change(origin, lambda held: _with(held, new))

    def beyond(self, origin: str, size: int) -> list[Sighting]:
        with self._store.reading() as tables:
            return _beyond(tables, origin, size)

    def date_for(self, origin: str, size: int, *, is_known: bool = False) -> int | None:
        """The time to put in a cosignature, or None if no time is known to be true.

        The head must lie on the history of the proven ones. `is_known` says that its tree existed
        before any larger head was seen, which then needs no proof.
        """
        now = self._now()
        later = self.beyond(origin, size)
        if later and not (later[0].is_first_sight and (is_known or later[0].is_proven)):
            return None
        # The first is the earliest, unless the clock has been set back.
        return min([now, *(one.seconds for one in later)])

    def seconds_beyond(self, origin: str, size: int) -> int:
        """For how long the log has been known to be larger than that."""
        now = self._now()
        return max([0, *(now - one.seconds for one in self.beyond(origin, size))])

    def forget_below(self, transaction: Transaction, origin: str, size: int) -> None:
        """For a size that is cosigned, since no smaller one will be."""
        transaction.heads.put_sightings(origin, _beyond(transaction, origin, size - 1))

    def forget(self, origin: str, sighting: Sighting) -> None:
        self._change(origin, lambda held: [one for one in held if one != sighting])

    def align(self, origin: str, size: int, keys: Iterable[VerifierKey]) -> None:
        """Given the largest size that is proven, and the keys that now speak for the log.

        A retired key's unproven word is dropped, or its thief could stop the log's cosignatures
        for good. And an earlier release stored heads with no note of when it saw them.
        """
        ids = {one.id.hex() for key in keys for one in (key, *key.members)}
        found = Sighting(size, self._now(), "", is_first_sight=False, is_proven=True)

        def aligned(held: list[Sighting]) -> list[Sighting]:
            kept = [one for one in held if one.is_proven or ids & _signers(one)]
            return _with(kept, found)

        self._change(origin, aligned)

    def _change(
        self,
        origin: str,
        changed: Callable[[list[Sighting]], list[Sighting]],
        transaction: Transaction | None = None,
    ) -> None:
        if transaction is not None:
            held = transaction.heads.sightings(origin)
            if (new := changed(held)) != held:
                transaction.heads.put_sightings(origin, new)
            return
        with self._store.reading() as tables:
            held = tables.heads.sightings(origin)
        if changed(held) != held:
            self._store.write(lambda transaction: self._change(origin, changed, transaction))

    def _now(self) -> int:
        return self._clock() // SECOND


def _beyond(tables: Tables, origin: str, size: int) -> list[Sighting]:
    return [one for one in tables.heads.sightings(origin) if one.size > size]


def _proven(held: list[Sighting], size: int, note: Note) -> list[Sighting]:
    """A head keeps the time of its first sight. A rival of the same size stays unproven."""
    return [
        one._replace(is_proven=True, note="")
        if one.size == size and one.note and Note.parse(one.note.encode()).text == note.text
        else one
        for one in held
    ]


def _signers(sighting: Sighting) -> set[str]:
    return set(sighting.key_ids.split())


def _covers(one: Sighting, other: Sighting) -> bool:
    """It is no smaller, and no change of keys drops it and leaves the other."""
    lasts = one.is_proven or (not other.is_proven and _signers(one) >= _signers(other))
    return lasts and one.size >= other.size


def _with(held: list[Sighting], new: Sighting) -> list[Sighting]:
    if not new.size or any(_covers(one, new) for one in held):
        return held
    if held and held[-1].seconds == new.seconds:
        last = held[-1]
        if last.is_first_sight and new.is_first_sight and _covers(new, last):
            return [*held[:-1], new]
    return _bounded([*held, new])


def _bounded(held: list[Sighting]) -> list[Sighting]:
    """Two become one that dates nothing, since neither time is true for all of their sizes."""
    if len(held) > _MOST_KEPT:
        for (at, one), (to, other) in combinations(list(enumerate(held))[_OLDEST_KEPT:], 2):
            if one.is_proven == other.is_proven and _covers(other, one):
                seconds = min(one.seconds, other.seconds)
                merged = other._replace(seconds=seconds, is_first_sight=False)
                return [*held[:at], merged, *held[at + 1 : to], *held[to + 1 :]]
    return held
