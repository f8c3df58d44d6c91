"""The walk down from a node, and the last few walks, which a follower's next query carries on.

They are kept here and not by the follower, since a path may lead through nodes that it cannot read.
The log only grows, so what was found stays true.
"""

from __future__ import annotations

import threading
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Set
from dataclasses import dataclass, field

from fednode.graph.refs import Ref
from fednode.store.tables.nodes import NodeEntry, chunks
from fednode.store.transaction import Tables

# A position takes 8 bytes.
MOST_POSITIONS = 2**22
# What a walk takes besides its positions, so that empty ones are bounded too.
_OVERHEAD = 128


def descendants(
    tables: Tables, start: NodeEntry, size: int, not_past: Set[int] = frozenset()
) -> set[int]:
    reached: set[int] = set()
    generation = [start.position]
    while generation:
        new = set(tables.nodes.children(generation, size)) - reached
        reached |= new
        generation = list(new - not_past)
    return reached


@dataclass
class _Walk:
    # Rising: all the descendants among the log's first `size` entries.
    found: array[int] = field(default_factory=lambda: array("q"))
    size: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)
    # How much of the limit it has been counted for.
    weight: int = 0

    def carry_on(self, tables: Tables, start: NodeEntry, size: int) -> None:
        """By reading the new entries, unless walking again is less work."""
        if size - self.size > len(self.found):
            self.found, self.size = array("q", sorted(descendants(tables, start, size))), size
        else:
            for chunk in chunks(range(self.size, size)):
                for position, header in tables.nodes.entries(chunk):
                    parents = filter(None, map(tables.find, header.parents))
                    if any(self._leads_to(one.position, start) for one in parents):
                        self.found.append(position)
                    # So that a failed read leaves it whole.
                    self.size = position + 1
        self.size = max(self.size, size)

    def _leads_to(self, position: int, start: NodeEntry) -> bool:
        at = bisect_left(self.found, position)
        return position == start.position or position in self.found[at : at + 1]


class RecentWalks:
    """Safe to use from many threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The one that has gone unused the longest comes first.
        self._walks: OrderedDict[Ref, _Walk] = OrderedDict()
        self._weight = 0

    def below(self, tables: Tables, start: NodeEntry, least: int, size: int) -> array[int]:
        """The descendants from the position `least` on, rising."""
        ref = start.header.ref
        with self._lock:
            walk = self._walks.setdefault(ref, _Walk())
            self._walks.move_to_end(ref)
        with walk.lock:
            try:
                walk.carry_on(tables, start, size)
            finally:
                self._weigh(ref, walk)
            return walk.found[bisect_left(walk.found, least) : bisect_left(walk.found, size)]

    def _weigh(self, ref: Ref, walk: _Walk) -> None:
        with self._lock:
            if self._walks.get(ref) is not walk:
                return
            weight = _OVERHEAD + len(walk.found)
            self._weight += weight - walk.weight
            walk.weight = weight
            if weight > MOST_POSITIONS:
                self._walks.move_to_end(ref, last=False)
            while self._weight > MOST_POSITIONS:
                self._weight -= self._walks.popitem(last=False)[1].weight
