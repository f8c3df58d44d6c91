"""A CAGE topology: which node may precede which. It may have cycles and self-edges."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, cast

from fednode.errors import InvalidInput, LimitExceeded
from fednode.structure.topology.json_checks import Problem, is_name, key_problems, quoted

MAX_NODES = 10_000
MAX_EDGES = 100_000

UNKNOWN_NODE = "UNKNOWN_NODE"
UNRESOLVABLE_CYCLE = "UNRESOLVABLE_CONTRACTION_CYCLE"
ILLEGAL_EDGE = "ILLEGAL_EXECUTED_EDGE"

_REQUIRED = ("nodes", "parentEdges", "terminalNode")
_OPTIONAL = ("interruptNode", "attestationNodes")
_INVALID = "INVALID_TOPOLOGY"


@dataclass(frozen=True)
class Topology:
    nodes: frozenset[str]
    parents: Mapping[str, Sequence[str]]
    # The nodes whose steps can be parents.
    attested: frozenset[str]

    @classmethod
    def parse(cls, document: object) -> Topology:
        if problem := next(topology_problems(document), None):
            raise InvalidInput(
                f"the topology is not valid: {problem}", remedy="Correct that part of it."
            )
        sound = cast("dict[str, Any]", document)
        return cls(
            frozenset(sound["nodes"]),
            {name: tuple(before) for name, before in sound["parentEdges"].items()},
            frozenset(sound.get("attestationNodes", sound["nodes"])),
        )


def topology_digest(document: object) -> str:
    """SHA-256 of its RFC 8785 form. A topology holds no number, so only the key order is work."""
    Topology.parse(document)
    text = json.dumps(in_key_order(document), ensure_ascii=False, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def in_key_order(value: object) -> object:
    if not isinstance(value, dict):
        return value
    keys = sorted(value, key=lambda key: str(key).encode("utf-16-be", "surrogatepass"))
    return {key: in_key_order(value[key]) for key in keys}


def topology_problems(document: object) -> Iterator[Problem]:
    if not isinstance(document, dict):
        yield Problem(_INVALID, "topology", "a topology is an object")
        return
    _check_size(document)
    yield from key_problems(document, "topology", _REQUIRED, _OPTIONAL)
    nodes, declared = document.get("nodes"), None
    if "nodes" in document:
        yield from _list_problems(nodes, "topology.nodes", None)
        if nodes == []:
            yield Problem(_INVALID, "topology.nodes", "a topology has at least one node")
        elif isinstance(nodes, list):
            declared = set(filter(is_name, nodes))
    edges = document.get("parentEdges", {})
    if isinstance(edges, dict):
        for name, before in edges.items():
            path = f"topology.parentEdges.{name!s:.80}"
            yield from _name_problems(name, path, declared)
            yield from _list_problems(before, path, declared)
    else:
        yield Problem(_INVALID, "topology.parentEdges", "expected an object of lists of names")
    if "terminalNode" in document:
        yield from _name_problems(document["terminalNode"], "topology.terminalNode", declared)
    if document.get("interruptNode") is not None:
        yield from _name_problems(document["interruptNode"], "topology.interruptNode", None)
    if "attestationNodes" in document:
        yield from _list_problems(document["attestationNodes"], "topology.attestationNodes", None)


def _check_size(document: dict[Any, Any]) -> None:
    nodes, edges = document.get("nodes"), document.get("parentEdges")
    if isinstance(nodes, list) and len(nodes) > MAX_NODES:
        raise LimitExceeded(f"a topology has at most {MAX_NODES:,} nodes")
    lists = edges.values() if isinstance(edges, dict) else ()
    if sum(len(before) for before in lists if isinstance(before, list)) > MAX_EDGES:
        raise LimitExceeded(f"a topology has at most {MAX_EDGES:,} edges")


def _list_problems(names: object, path: str, declared: set[str] | None) -> Iterator[Problem]:
    if not isinstance(names, list):
        yield Problem(_INVALID, path, f"expected a list of names, not {quoted(names)}")
        return
    seen = set()
    for at, name in enumerate(names):
        yield from _name_problems(name, f"{path}[{at}]", declared)
        if is_name(name):
            if name in seen:
                yield Problem(_INVALID, f"{path}[{at}]", f"{quoted(name)} is listed twice")
            seen.add(name)


def _name_problems(name: object, path: str, declared: set[str] | None) -> Iterator[Problem]:
    if not is_name(name):
        yield Problem(_INVALID, path, f"expected a name, not {quoted(name)}")
    elif declared is not None and name not in declared:
        yield Problem("UNDECLARED_NODE", path, f"{quoted(name)} is not in nodes")


class Predecessors(NamedTuple):
    # The newest step of each of these nodes is a candidate.
    boundary: frozenset[str]
    # The search met a loop of which no member counts as recorded.
    unresolvable: bool
    edges_followed: int


class Contraction:
    """Which earlier steps a step may cite, when the nodes between them left no record.

    It takes a run's steps in order. The format searches path by path, and reachability gives the
    same answer in linear time.
    """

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

    def reach(self, name: str, recorded: Container[str]) -> Predecessors:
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
        return Predecessors(frozenset(boundary), self._has_loop(silent), followed)

    def allows(self, reach: Predecessors, parent_name: str, parent: Hashable) -> bool:
        return parent_name in reach.boundary and self.newest[parent_name] == parent

    def _has_loop(self, nodes: set[str]) -> bool:
        parents = self._topology.parents
        among = {node: nodes.intersection(parents.get(node, ())) for node in nodes}
        try:
            TopologicalSorter(among).prepare()
        except CycleError:
            return True
        return False


def why_illegal(reach: Predecessors, name: str, parent_name: str) -> str:
    if parent_name in reach.boundary:
        return f"its parent is not the newest earlier step of {parent_name!r:.80}"
    return f"the topology does not let {parent_name!r:.80} be a parent of {name!r:.80} here"
