"""Where each node is drawn: a lane for each party and a row for each node, with time running down.

Invariant: every edge runs downward, whatever the parties' clocks say.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fednode.graph import kinds
from fednode.graph.node import Node

# The gutter beside a lane has room for this many edges. Any more share the outermost track.
TRACKS = 4


@dataclass(frozen=True)
class LayoutRow:
    node: Node
    lane: int
    # The step's outcome, where that has no row of its own.
    folded: Node | None


@dataclass(frozen=True)
class LayoutEdge:
    parent: int
    child: int
    # 0 drops straight onto the child. Others go round the rows between, in the child's gutter.
    track: int


@dataclass(frozen=True)
class Layout:
    lanes: list[str]
    rows: list[LayoutRow]
    edges: list[LayoutEdge]
    # The same edges, for a screen too narrow to put the lanes side by side.
    edges_in_one_lane: list[LayoutEdge]


def lay_out(nodes: Sequence[Node]) -> Layout:
    ordered = _by_time(nodes)
    by_ref = {node.ref: node for node in nodes}
    lanes: dict[str, int] = {}
    rows: list[LayoutRow] = []
    row_of: dict[str, int] = {}
    for node in ordered:
        if node.ref in row_of:
            continue
        folded = by_ref.get(node.outcome["ref"]) if node.outcome else None
        # One that rests on more than its step, such as a reply, must come below that too.
        if folded is not None and (folded.kind != kinds.OUTCOME or folded.parents != [node.ref]):
            folded = None
        row_of |= {member.ref: len(rows) for member in (node, folded) if member is not None}
        rows.append(LayoutRow(node, lanes.setdefault(node.partition, len(lanes)), folded))
    stacked = [replace(row, lane=0) for row in rows]
    return Layout(list(lanes), rows, _route(rows, row_of), _route(stacked, row_of))


def _by_time(nodes: Sequence[Node]) -> list[Node]:
    """The earliest first, of those whose parents are placed."""
    held = {node.ref for node in nodes}
    children: dict[str, list[int]] = defaultdict(list)
    waiting = []
    for place, node in enumerate(nodes):
        parents = held.intersection(node.parents)
        waiting.append(len(parents))
        for parent in parents:
            children[parent].append(place)
    ready = [(n.header.core.time, place) for place, n in enumerate(nodes) if not waiting[place]]
    heapq.heapify(ready)
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)[1]])
        for child in children[ordered[-1].ref]:
            waiting[child] -= 1
            if not waiting[child]:
                heapq.heappush(ready, (nodes[child].header.core.time, child))
    return ordered


def _route(rows: Sequence[LayoutRow], row_of: dict[str, int]) -> list[LayoutEdge]:
    edges = []
    last_in_lane: dict[int, int] = {}
    # For a lane's track, the last edge on it. Edges from one parent may share a track.
    taken: dict[tuple[int, int], LayoutEdge] = {}
    for child, row in enumerate(rows):
        parents = {row_of[ref] for ref in row.node.parents if ref in row_of}
        for parent in sorted(parents, reverse=True):
            track = 0
            if last_in_lane.get(row.lane, -1) > parent:
                for track in range(1, TRACKS + 1):
                    last = taken.get((row.lane, track))
                    if last is None or last.child <= parent or last.parent == parent:
                        break
            edges.append(LayoutEdge(parent, child, track))
            taken[row.lane, track] = edges[-1]
        last_in_lane[row.lane] = child
    return edges
