"""Holds a native run to a topology, one step at a time. It reads headers only, never a field."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

import msgspec

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.header import parents_of
from fednode.graph.refs import Ref
from fednode.structure.contraction import (
    ILLEGAL_EDGE,
    UNKNOWN_NODE,
    UNRESOLVABLE_CYCLE,
    Contraction,
    why_illegal,
)
from fednode.structure.run_rules import Breach, Candidate, Recorded
from fednode.structure.topology import Topology, topology_digest
from fednode.v1 import node_pb2 as pb

RULE = "topology"

_RUNS_OF_NODES = kinds.STEPS - {kinds.APPROVAL}
# These take effect on admission, so a gate of such a kind needs no outcome.
_IMMEDIATE = (kinds.MUTATION, kinds.ZONE_TRANSITION)


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    gates: dict[str, list[str]] = {}
    joins: list[str] = []
    max_passes: dict[str, Annotated[int, msgspec.Meta(ge=1)]] = {}


class _Step(NamedTuple):
    name: str
    ref: Ref


class _Ancestry(NamedTuple):
    # The gates that had succeeded on every path to a node.
    gates: frozenset[str] = frozenset()
    # The steps of joinable nodes that it descends from, less some that are superseded.
    joinable: frozenset[_Step] = frozenset()


class TopologyRules:
    def __init__(self, digest: str, topology: object, options: object) -> None:
        if digest != (actual := topology_digest(topology)):
            raise InvalidInput(f"a binding is named by its topology's digest, which is {actual}")
        self._topology = Topology.parse(topology)
        self._options = _parse_options(options, self._topology)
        self._gates = {gate for gates in self._options.gates.values() for gate in gates}
        self._joins = set(self._options.joins)
        self._contraction = Contraction(self._topology)
        self._passes: Counter[str] = Counter()
        self._steps: dict[Ref, _Step] = {}
        # What citing each node means: a step itself, or the nearest steps behind any other node.
        self._stands_for: dict[Ref, frozenset[_Step]] = {}
        self._ancestry: dict[Ref, _Ancestry] = {}
        self._superseded: set[_Step] = set()

    def add(self, node: Recorded) -> None:
        core, ref, parents = node.header.core, node.header.ref, node.header.parents
        if core.kind == kinds.BINDING:
            return
        self._ancestry[ref] = self._inherited(parents)
        if core.kind in _RUNS_OF_NODES:
            step = self._steps[ref] = _Step(core.name, ref)
            self._stands_for[ref] = frozenset({step})
            self._passes[step.name] += 1
            self._contraction.add(step.name, ref)
            if step.name in self._joins:
                self._supersede_by(step)
            if core.kind in _IMMEDIATE:
                self._succeed(step, ref)
        elif core.kind == kinds.OUTCOME:
            self._stands_for[ref] = self._cited(parents[:1])
            if core.outcome.status == "ok" and parents[0] in self._steps:
                self._succeed(self._steps[parents[0]], ref, parents[0])
        else:
            self._stands_for[ref] = self._cited(parents)

    def breaches(self, step: Candidate) -> Iterator[Breach]:
        for code, why in self._faults(step.core):
            yield Breach(RULE, f"{code}: {why}.")

    def _faults(self, core: pb.Core) -> Iterator[tuple[str, str]]:
        name, parents = core.name, parents_of(core)
        if name not in self._topology.nodes:
            yield UNKNOWN_NODE, f"{name!r:.80} is not in the topology"
            return
        # Only what has run counts as recorded, since the run may end after any step.
        reach = self._contraction.reach(name, self._passes)
        if reach.unresolvable:
            yield UNRESOLVABLE_CYCLE, f"a loop before {name!r:.80} has no step yet"
        for parent in sorted(self._cited(parents)):
            if parent.name in self._joins and parent.name in reach.boundary:
                legal = parent not in self._superseded
            else:
                legal = self._contraction.allows(reach, parent.name, parent.ref)
            if not legal:
                yield ILLEGAL_EDGE, why_illegal(reach, name, parent.name)
                break
        if skipped := set(self._options.gates.get(name, ())) - self._inherited(parents).gates:
            gate = min(skipped)
            yield "GATE_SKIPPED", f"{gate!r:.80} has not succeeded on every path to this step"
        cap = self._options.max_passes.get(name)
        if cap is not None and self._passes[name] >= cap:
            yield "TOO_MANY_PASSES", f"{name!r:.80} has used all its passes in this run"

    def _cited(self, parents: Iterable[Ref]) -> frozenset[_Step]:
        known = [self._stands_for[ref] for ref in parents if ref in self._stands_for]
        return known[0] if len(known) == 1 else frozenset().union(*known)

    def _inherited(self, parents: Iterable[Ref]) -> _Ancestry:
        """It goes through annotations too, so that none is a way round a gate."""
        known = [self._ancestry[ref] for ref in parents if ref in self._ancestry]
        if len(known) <= 1:
            return known[0] if known else _Ancestry()
        return _Ancestry(
            frozenset.intersection(*(one.gates for one in known)),
            frozenset().union(*(one.joinable for one in known)) - self._superseded,
        )

    def _supersede_by(self, step: _Step) -> None:
        ancestry = self._ancestry[step.ref]
        earlier = {one for one in ancestry.joinable if one.name == step.name}
        self._superseded |= earlier
        self._ancestry[step.ref] = ancestry._replace(joinable=ancestry.joinable - earlier | {step})

    def _succeed(self, step: _Step, *refs: Ref) -> None:
        if step.name in self._gates:
            for ref in refs:
                ancestry = self._ancestry[ref]
                self._ancestry[ref] = ancestry._replace(gates=ancestry.gates | {step.name})


def _parse_options(given: object, topology: Topology) -> _Options:
    remedy = "Give gates as {node: [gate]}, joins as [node] and max_passes as {node: count}."
    try:
        options = msgspec.convert(given, _Options)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"a topology's options: {error!s:.200}", remedy=remedy) from error
    gates = [gate for gates in options.gates.values() for gate in gates]
    if unknown := {*options.gates, *gates, *options.joins, *options.max_passes} - topology.nodes:
        raise InvalidInput(
            f"an option names {min(unknown)!r:.80}, which is not in the topology", remedy=remedy
        )
    if silent := {*gates, *options.joins} - topology.attested:
        raise InvalidInput(
            f"{min(silent)!r:.80} is not an attestation node, so it can be no gate and no join",
            remedy="Add it to attestationNodes.",
        )
    return options
