"""Long values that passed lately, and which of them a new one continues, as a chat's turn does."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from fednode.graph.fields.splices import Splice, splices_between, weight_of

T = TypeVar("T")

# For each run, each reach and each ending.
MOST_COMPARED = 8

_ENDING = 256
_MOST_GROWTH = 2**16
# About what the closing brackets and the rounding to blocks come to.
_SLIGHT = 512


class RecentValue(NamedTuple, Generic[T]):
    value: bytes
    lineage: str
    # Where the peer has it.
    place: T


class RecentValues(Generic[T]):
    """A `reach` is the lineage that a value's writer may read. No other reach finds the value.

    One thread at a time may change it, while any others read.
    """

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        # The oldest first, each with its cues.
        self._values: dict[Hashable, tuple[RecentValue[T], list[Hashable]]] = {}
        # The newest first.
        self._keys_by_cue: dict[Hashable, tuple[Hashable, ...]] = {}

    def add(self, key: Hashable, recent: RecentValue[T], reach: str) -> None:
        self.remove(key)
        # The next turn will have rewritten the very end.
        end = (len(recent.value) - _ENDING // 4) // _ENDING * _ENDING
        cues: list[Hashable] = [
            (reach, recent.lineage),
            (reach,),
            (reach, recent.value[end - _ENDING : end]),
        ]
        self._values[key] = recent, cues
        for cue in cues:
            self._keys_by_cue[cue] = (key, *self._keys_by_cue.get(cue, ()))[:MOST_COMPARED]
        self._room -= len(recent.value)
        while self._room < 0:
            self.remove(next(iter(self._values)))

    def remove(self, key: Hashable) -> None:
        if key not in self._values:
            return
        recent, cues = self._values.pop(key)
        self._room += len(recent.value)
        for cue in cues:
            if rest := tuple(one for one in self._keys_by_cue.get(cue, ()) if one != key):
                self._keys_by_cue[cue] = rest
            else:
                self._keys_by_cue.pop(cue, None)

    def get(self, key: Hashable) -> RecentValue[T] | None:
        return held[0] if (held := self._values.get(key)) else None

    def has_run(self, lineage: str, reach: str) -> bool:
        return (reach, lineage) in self._keys_by_cue

    def has_reach(self, reach: str) -> bool:
        return (reach,) in self._keys_by_cue

    def candidates(self, value: bytes, lineage: str, reach: str) -> Iterator[RecentValue[T]]:
        """The likeliest first. By its ending, a chat is found among any number of others."""
        seen = set()
        last = len(value) // _ENDING * _ENDING
        ends = range(last, max(_ENDING, last - _MOST_GROWTH), -_ENDING)
        endings = ((reach, value[end - _ENDING : end]) for end in ends)
        ending = next(filter(self._keys_by_cue.__contains__, endings), None)
        for cue in (ending, (reach, lineage), (reach,)):
            for key in self._keys_by_cue.get(cue, ()):
                if key not in seen and (recent := self.get(key)):
                    seen.add(key)
                    yield recent


def continued(
    candidates: Iterable[RecentValue[T]], value: bytes, lineage: str
) -> tuple[RecentValue[T], list[Splice]] | None:
    """The one that the value is to take over from, and the edits."""
    ways = []
    for old in candidates:
        # Comparing with a far longer one would cost its size, and could not succeed.
        if len(old.value) * 3 // 4 > len(value):
            continue
        splices = splices_between(old.value, value)
        removed = sum(one.removed for one in splices)
        if removed <= min(_SLIGHT, len(old.value) // 4) and weight_of(splices) < len(value) // 8:
            return old, splices
        # Otherwise two chats with one opening would undo each other's edits, turn by turn.
        replaced = sum(min(one.removed, len(one.added)) for one in splices)
        if removed <= len(old.value) // 4 and (old.lineage == lineage or replaced <= _SLIGHT):
            ways.append((old, splices))
    return min(ways, key=lambda way: weight_of(way[1]), default=None)
