"""Which earlier steps a step may cite, when the nodes between them left no record.

The format searches path by path. Reachability gives the same answer in time linear in the topology.
"""

from __future__ import annotations

from collections.abc import Container, Hashable
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from fednode.structure.topology import Topology

UNKNOWN_NODE = "UNKNOWN_NODE"
UNRESOLVABLE_CYCLE = "UNRESOLVABLE_CONTRACTION_CYCLE"
ILLEGAL_EDGE = "ILLEGAL_EXECUTED_EDGE"


class Reach(NamedTuple):
    # The newest step of each of these nodes is a candidate.
    boundary: frozenset[str]
    # The search met a loop of which no member counts as recorded.
    unresolvable: bool
    edges_followed: int


class Contraction:
    """Takes a run's steps in order."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        # By attestation node.
        self.newest: dict[str, Hashable] = {}

    def add(self, name: str, step: Hashable) -> bool:
        """True if later searches may end elsewhere than earlier ones did."""
        if name not in self._topology.attested or name not in self._topology.nodes:
            return False
        is_first = name not in self.newest
        self.newest[name] = step
        return is_first

    def reach(self, name: str, recorded: Container[str]) -> Reach:
        """For a step of `name` that would come next. Its own node counts as recorded."""
        parents = self._topology.parents
        boundary, walked = set(), set()
        ahead = list(parents.get(name, ()))
        followed = len(ahead)
        while ahead:
            node = ahead.pop()
            if node in self.newest:
                boundary.add(node)
            elif node not in walked:
                walked.add(node)
                before = parents.get(node, ())
                ahead += before
                followed += len(before)
        silent = {node for node in walked if node != name and node not in recorded}
        return Reach(frozenset(boundary), self._has_loop(silent), followed)

    def allows(self, reach: Reach, parent_name: str, parent: Hashable) -> bool:
        return parent_name in reach.boundary and self.newest[parent_name] == parent

    def _has_loop(self, nodes: set[str]) -> bool:
        parents = self._topology.parents
        among = {node: nodes.intersection(parents.get(node, ())) for node in nodes}
        try:
            TopologicalSorter(among).prepare()
        except CycleError:
            return True
        return False


def why_illegal(reach: Reach, name: str, parent_name: str) -> str:
    if parent_name in reach.boundary:
        return f"its parent is not the newest earlier step of {parent_name!r:.80}"
    return f"the topology does not let {parent_name!r:.80} be a parent of {name!r:.80} here"
