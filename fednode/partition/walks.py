"""Ancestors and descendants, within one partition."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from heapq import heappop, heappush

from fednode.errors import Damaged
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.store.nodes import Entry
from fednode.store.tables import Tables


def ancestry(
    tables: Tables, starts: Iterable[Entry], within: Callable[[Header], bool] = lambda _: True
) -> set[int]:
    """The starts and all before them. It ends at foreign parents, and outside `within`."""
    pending = list(starts)
    reached = {entry.position for entry in pending}
    met = {entry.header.ref.id for entry in pending}
    while pending:
        entry = pending.pop()
        if entry.position < 0:
            continue
        for ref in entry.header.parents:
            if ref.id not in met:
                met.add(ref.id)
                parent = held(tables, ref)
                if parent.position < 0 or within(parent.header):
                    reached.add(parent.position)
                    pending.append(parent)
    return reached


def descendants(tables: Tables, start: Entry, size: int, not_past: set[int]) -> set[int]:
    reached: set[int] = set()
    generation = [start.position]
    while generation:
        new = set(tables.nodes.children(generation, size)) - reached
        reached |= new
        generation = list(new - not_past)
    return reached


def first_descendants(tables: Tables, start: Entry, size: int, count: int) -> set[int]:
    """In the order of the log, in which a child lies after its parents."""
    reached: set[int] = set()
    # For each node that has been reached, its next child, and itself.
    ahead: list[tuple[int, int]] = []

    def look_on(parent: int, after: int) -> None:
        for child in tables.nodes.children_after(parent, after, 1):
            heappush(ahead, (child, parent))

    look_on(start.position, -1)
    while ahead and ahead[0][0] < size and len(reached) < count:
        child, parent = heappop(ahead)
        look_on(parent, child)
        if child not in reached:
            reached.add(child)
            look_on(child, -1)
    return reached


def held(tables: Tables, ref: Ref) -> Entry:
    """A node that a stored header names, and that must therefore be stored too."""
    entry = tables.find(ref)
    if entry is None:
        raise Damaged(f"{ref} is named by a stored node, and is missing")
    return entry
