"""The lines of a terminal graph. A node holds a lane until its last child is drawn.

The width is bounded: a node that finds no lane free holds none, and its children name it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fednode.report.view import Item

MAX_LANES = 8
NODE = "●"
GLYPHS = "●│─├┤┼└┘┴"
TO_ASCII = str.maketrans(GLYPHS, "*|-+++`''")


class Rail(NamedTuple):
    beside: str
    below: str
    # Parents that no line leads to.
    undrawn: list[str]


def rails(items: Sequence[Item]) -> Iterator[Rail]:
    children = Counter(parent for item in items for parent in item.parents)
    lanes: dict[str, int] = {}
    for item in items:
        children.subtract(item.parents)
        undrawn = [parent for parent in item.parents if parent not in lanes]
        joined = {lanes[parent] for parent in item.parents if parent in lanes}
        ended = [lanes.pop(p) for p in item.parents if p in lanes and not children[p]]
        passing = set(lanes.values())
        own = min(ended or set(range(MAX_LANES + 1)) - passing)
        beside = _beside(own, joined, passing)
        if children[item.ref] and own < MAX_LANES:
            lanes[item.ref] = own
            passing.add(own)
        below = " ".join("│" if lane in passing else " " for lane in range(MAX_LANES))
        yield Rail(beside, below.rstrip(), undrawn)


def _beside(own: int, joined: set[int], passing: set[int]) -> str:
    left, right = min(joined | {own}), max(joined | {own})
    cells = []
    for lane in range(max(passing | {right}) + 1):
        if lane == own:
            cell = NODE
        elif lane in joined:
            at_left, between, at_right = "├┼┤" if lane in passing else "└┴┘"
            cell = at_left if lane == left else at_right if lane == right else between
        elif lane in passing:
            cell = "│"
        else:
            cell = "─" if left < lane < right else " "
        cells.append(cell + ("─" if left <= lane < right else " "))
    return "".join(cells).rstrip()
