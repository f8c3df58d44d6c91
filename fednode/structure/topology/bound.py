"""Holds a native run to a topology, one step at a time. It reads headers only, never a field."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.header import parents_of
from fednode.graph.refs import Ref
from fednode.structure.run_rules import (
    Breach,
    ByNode,
    Candidate,
    Recall,
    Recorded,
    from_text,
    to_text,
)
from fednode.structure.topology.topology import (
    ILLEGAL_EDGE,
    UNKNOWN_NODE,
    UNRESOLVABLE_CYCLE,
    Contraction,
    Topology,
    topology_digest,
    why_illegal,
)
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


class _Known(NamedTuple):
    # What citing the node means: a step itself, or the nearest steps behind any other node.
    stands_for: frozenset[_Step]
    # The gates that had succeeded on every path to it.
    gates: frozenset[str]
    # By joinable node, the nearest step of it that this descends from, or where several such meet.
    joinable: dict[str, Ref]
    # By joinable node, those that meet here, until a later step of it supersedes them.
    meeting: dict[str, frozenset[Ref]]
    is_superseded: bool = False


class TopologyRules:
    def __init__(
        self, digest: str, topology: object, options: object, recall: Recall | None = None
    ) -> None:
        if digest != (actual := topology_digest(topology)):
            raise InvalidInput(f"a binding is named by its topology's digest, which is {actual}")
        self._topology = Topology.parse(topology)
        self._options = _parse_options(options, self._topology)
        self._gates = {gate for gates in self._options.gates.values() for gate in gates}
        self._joins = set(self._options.joins)
        self._contraction = Contraction(self._topology)
        self._passes: Counter[str] = Counter()
        self.by_node = ByNode(_Known, recall)

    def summary(self) -> str:
        return to_text((dict(self._passes), self._contraction.newest))

    def resume(self, summary: str, _node: Callable[[Ref], Recorded]) -> None:
        passes, newest = from_text(summary, tuple[dict[str, int], dict[str, Ref]])
        self._passes.update(passes)
        self._contraction.newest.update(newest)

    def add(self, node: Recorded) -> None:
        core, ref, parents = node.header.core, node.header.ref, node.header.parents
        if core.kind == kinds.BINDING:
            return
        known = self._known(parents)
        gates, (joinable, meeting) = _gates(known), _joinable(known, ref)
        if core.kind in _RUNS_OF_NODES:
            name, stands_for = core.name, frozenset({_Step(core.name, ref)})
            self._passes[name] += 1
            self._contraction.add(name, ref)
            if name in self._joins:
                self._supersede(name, [one.joinable[name] for one in known if name in one.joinable])
                meeting.pop(name, None)
                joinable = {**joinable, name: ref}
            if core.kind in _IMMEDIATE and name in self._gates:
                gates |= {name}
        elif core.kind == kinds.OUTCOME:
            stands_for = _cited(self._known(parents[:1]))
            if core.outcome.status == "ok" and (gate := self._gate_at(parents[0], stands_for)):
                step = self.by_node[parents[0]]
                self.by_node[parents[0]] = step._replace(gates=step.gates | {gate})
                gates |= {gate}
        else:
            stands_for = _cited(known)
        self.by_node[ref] = _Known(stands_for, gates, joinable, meeting)

    def breaches(self, step: Candidate) -> Iterator[Breach]:
        for code, why in self._faults(step.core):
            yield Breach(RULE, f"{code}: {why}.")

    def _faults(self, core: pb.Core) -> Iterator[tuple[str, str]]:
        name, parents = core.name, self._known(parents_of(core))
        if name not in self._topology.nodes:
            yield UNKNOWN_NODE, f"{name!r:.80} is not in the topology"
            return
        # Only what has run counts as recorded, since the run may end after any step.
        reach = self._contraction.reach(name, self._passes)
        if reach.unresolvable:
            yield UNRESOLVABLE_CYCLE, f"a loop before {name!r:.80} has no step yet"
        for parent in sorted(_cited(parents)):
            if parent.name in self._joins and parent.name in reach.boundary:
                legal = not self.by_node[parent.ref].is_superseded
            else:
                legal = self._contraction.allows(reach, parent.name, parent.ref)
            if not legal:
                yield ILLEGAL_EDGE, why_illegal(reach, name, parent.name)
                break
        if skipped := set(self._options.gates.get(name, ())) - _gates(parents):
            gate = min(skipped)
            yield "GATE_SKIPPED", f"{gate!r:.80} has not succeeded on every path to this step"
        cap = self._options.max_passes.get(name)
        if cap is not None and self._passes[name] >= cap:
            yield "TOO_MANY_PASSES", f"{name!r:.80} has used all its passes in this run"

    def _known(self, parents: Iterable[Ref]) -> list[_Known]:
        """Those in this run, but for its binding."""
        return [known for known in map(self.by_node.get, parents) if known is not None]

    def _gate_at(self, ref: Ref, stands_for: frozenset[_Step]) -> str | None:
        """Its name, if the node is itself a step of a gate."""
        step = next(iter(stands_for), None)
        return step.name if step and step.ref == ref and step.name in self._gates else None

    def _supersede(self, name: str, behind: list[Ref]) -> None:
        """Each meeting is emptied, so none is walked twice."""
        while behind:
            known = self.by_node[ref := behind.pop()]
            if name not in known.meeting:
                self.by_node[ref] = known._replace(is_superseded=True)
            elif known.meeting[name]:
                behind += known.meeting[name]
                self.by_node[ref] = known._replace(meeting={**known.meeting, name: frozenset()})


def _cited(parents: Sequence[_Known]) -> frozenset[_Step]:
    known = [one.stands_for for one in parents]
    return known[0] if len(known) == 1 else frozenset().union(*known)


def _gates(parents: Sequence[_Known]) -> frozenset[str]:
    """It goes through annotations too, so that none is a way round a gate."""
    if len(parents) <= 1:
        return parents[0].gates if parents else frozenset()
    return frozenset.intersection(*(one.gates for one in parents))


def _joinable(
    parents: Sequence[_Known], ref: Ref
) -> tuple[dict[str, Ref], dict[str, frozenset[Ref]]]:
    """The `joinable` and the `meeting` that a node inherits."""
    if len(parents) == 1:
        return parents[0].joinable, {}
    behind: dict[str, set[Ref]] = {}
    for one in parents:
        for name, nearest in one.joinable.items():
            behind.setdefault(name, set()).add(nearest)
    meeting = {name: frozenset(refs) for name, refs in behind.items() if len(refs) > 1}
    return {name: ref if name in meeting else refs.pop() for name, refs in behind.items()}, meeting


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
