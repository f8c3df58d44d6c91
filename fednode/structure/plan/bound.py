"""Holds each step of a run to the ready plan that the run is bound to.

Only two things are read beyond headers: the names of a verifier's fields, and, under a cap on
cost, the field `cost` of each outcome.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.fields.values import RESERVED_PREFIX
from fednode.graph.header import parents_of
from fednode.graph.refs import Ref
from fednode.structure.contract import parse_contract
from fednode.structure.plan.options import parse_options
from fednode.structure.plan.progress import Actor, PlanProgress, StoredTracks, performer
from fednode.structure.plan_analysis import analyse
from fednode.structure.run_rules import Breach, Candidate, Recall, Recorded, from_text, to_text
from fednode.v1 import node_pb2 as pb

COST_FIELD = "cost"

# Each parent of a step, in order, with what the step takes from it.
Links = dict[Ref, list[str]]


def read_summary(summary: str) -> tuple[StoredTracks, list[Ref]]:
    return from_text(summary, tuple[StoredTracks, list[Ref]])


class PlanRules:
    def __init__(
        self, digest: str, plan: object, options: object, recall: Recall | None = None
    ) -> None:
        self.contract = contract = parse_contract(plan)
        if contract.digest != digest:
            raise InvalidInput(
                f"the plan has the digest {contract.digest}, not {digest!r:.80}",
                remedy="Name a binding by the full digest of its plan.",
            )
        self.analysis = analyse(contract)
        if not self.analysis.ready:
            codes = ", ".join(sorted({blocker.code for blocker in self.analysis.blockers}))
            raise InvalidInput(
                f"the plan is not ready: {codes}",
                remedy="Revise it until `fednode plan check` passes.",
            )
        self.options = parse_options(options, contract)
        self.progress = PlanProgress(contract, recall)
        self.by_node = self.progress.owner
        self._binding: Ref | None = None
        self._started = 0
        self._charges: dict[Ref, float] = {}
        # The nodes that the charges come from. A cost is a field's value, and so is read again.
        self._charged: list[Ref] = []

    def summary(self) -> str:
        return to_text((self.progress.stored(), self._charged))

    def resume(self, summary: str, node: Callable[[Ref], Recorded]) -> None:
        begun, charged = read_summary(summary)
        self.progress.restore(begun, lambda ref: node(ref).header)
        for ref in charged:
            self._charge(node(ref))

    def add(self, node: Recorded) -> None:
        header, core = node.header, node.header.core
        self.progress.add(header)
        if core.kind == kinds.BINDING:
            self._binding, self._started = header.ref, core.time
        if (
            self.options.max_cost is not None
            and core.kind in kinds.WORK
            and self.progress.owner.get(header.ref) is not None
        ):
            self._charge(node)

    def _charge(self, node: Recorded) -> None:
        header, core = node.header, node.header.core
        self._charged.append(header.ref)
        if core.kind == kinds.OUTCOME:
            step = header.parents[0]
            self._charges[step] = max(self._charges[step], _amount(node.value(COST_FIELD)))
        else:
            self._charges[header.ref] = self.options.costs.get(core.name, 0)

    def breaches(self, step: Candidate) -> Iterator[Breach]:
        core, id = step.core, step.core.name
        if id not in self.progress.tracks:
            yield Breach("plan-node", "The plan has no node of this name.")
            return
        if not self.allows(id):
            yield Breach("plan-allowed", "The binding does not allow this node to run.")
        if core.kind == kinds.DELEGATION and performer(core) == (core.partition, ""):
            yield Breach("plan-actor", "A delegation within the partition must name its actor.")
        links = {
            ref: list(link.takes) for ref, link in zip(parents_of(core), core.parents, strict=True)
        }
        yield from self.turn_breaches(id)
        yield from self._edge_breaches(id, links)
        yield from self._cap_breaches(core)
        node = self.contract.node(id)
        if node.role == "verifier":
            yield from self._verifier_breaches(step, links)
        if self.progress.is_gate(id):
            yield Breach("plan-gate", "This node needs a person's approval.", approvable=True)
        elif node.side_effecting and self.options.nodes is None:
            reason = "An effect that the binding does not name needs an approval."
            yield Breach("plan-authority", reason, approvable=True)

    def allows(self, id: str) -> bool:
        return self.options.nodes is None or id in self.options.nodes

    def turn_breaches(self, id: str) -> Iterator[Breach]:
        """Why the node cannot run now, however it is proposed."""
        progress, node = self.progress, self.contract.node(id)
        if progress.tracks[id].running:
            yield Breach("plan-once", "This node was admitted already, and has no outcome yet.")
        elif progress.succeeded(id) or progress.halted(id):
            most = progress.most_passes(id)
            if node.role == "loop" and progress.tracks[id].passes >= most:
                yield Breach("plan-iterations", f"This loop makes at most {most} passes.")
            else:
                yield Breach("plan-once", "This node has run already.")
        if early := [one for one in progress.parents(id) if not progress.succeeded(one)]:
            yield Breach("plan-order", f"It comes after the success of: {', '.join(early)}.")
        if halted := sorted(filter(progress.halted, progress.ancestors(id))):
            yield Breach("plan-halted", f"It descends from what has halted: {', '.join(halted)}.")
        for parent in progress.parents(id):
            is_effect = self.contract.node(parent).side_effecting
            if is_effect and progress.succeeded(parent) and progress.owed(parent, "receipt"):
                yield Breach("plan-receipt", f"The effect {parent} has no receipt yet.")
        running = [other for other, track in progress.tracks.items() if track.running]
        if len(running) >= (most := self.contract.budget.max_parallel):
            yield Breach("plan-parallel", f"At most {most} nodes run at once.")
        if rivals := [other for other in running if other != id and self._conflict(id, other)]:
            yield Breach("plan-conflict", f"It shares a resource with: {', '.join(rivals)}.")

    def _conflict(self, first: str, second: str) -> bool:
        one, other = self.contract.node(first), self.contract.node(second)
        return bool(
            set(one.writes) & {*other.reads, *other.writes}
            or set(one.reads) & set(other.writes)
            or set(one.resources) & set(other.resources)
        )

    def _edge_breaches(self, id: str, links: Links) -> Iterator[Breach]:
        progress, node = self.progress, self.contract.node(id)
        received = {
            outcome.ref: parent
            for parent in node.depends_on
            if progress.succeeded(parent)
            and (outcome := progress.tracks[parent].outcome) is not None
            and links.get(outcome.ref) == progress.artifacts(parent, id)
        }
        reduces = node.role in ("reducer", "synthesizer")
        absent = [one for one in node.depends_on if one not in received.values()]
        if missing := ", ".join(absent):
            if reduces:
                counts = f"Expected {len(node.depends_on)} inputs, received {len(received)}."
                yield Breach("plan-fan-in", f"{counts} Missing: {missing}.")
            else:
                reason = f"It must take its declared artifacts from the outcome of: {missing}."
                yield Breach("plan-artifact", reason)
        elif reduces and [ref for ref in links if ref in received] != list(received):
            order = ", ".join(node.depends_on)
            yield Breach("plan-input-order", f"Its inputs come in this order: {order}.")
        if any(
            takes and ref not in received and progress.owner.get(ref) not in (None, id, *absent)
            for ref, takes in links.items()
        ):
            yield Breach("plan-undeclared", "It takes artifacts along no data edge of the plan.")
        previous = progress.tracks[id].outcome
        if node.role == "loop" and previous is not None and previous.ref not in links:
            yield Breach("plan-pass", "A pass must follow the outcome of the pass before it.")

    def _cap_breaches(self, core: pb.Core) -> Iterator[Breach]:
        seconds, most = self.options.max_seconds, self.options.max_cost
        if seconds is not None and core.time - self._started > seconds * 1e6:
            yield Breach("plan-time", "The time that the binding allows has run out.")
        if most is not None:
            total = math.fsum([*self._charges.values(), self.options.costs.get(core.name, 0)])
            # Three charges of 0.1 fit a cap of 0.3.
            if total > most and not math.isclose(total, most, rel_tol=1e-12):
                yield Breach("plan-cost", "It would exceed the cost that the binding allows.")

    def _verifier_breaches(self, step: Candidate, links: Links) -> Iterator[Breach]:
        core, tracks = step.core, self.progress.tracks
        node, actor = self.contract.node(core.name), performer(core)
        # Anyone could claim a queued step, its targets' actors included.
        if core.queued or any(
            _may_be_same(actor, other)
            for target in node.verifier_for
            for other in tracks[target].actors
        ):
            reason = (
                "A verifier and its targets need named, different actors, and it is not queued."
            )
            yield Breach("plan-verifier-actor", reason)
        declared = {
            self._binding,
            *(one.ref for id in node.depends_on if (one := tracks[id].outcome)),
            *(one.ref for id in node.control_after if (one := tracks[id].step)),
            *(
                one.ref
                for one in step.parents
                if one.core.kind == kinds.APPROVAL and self.progress.owner.get(one.ref) == node.id
            ),
        }
        if not declared.issuperset(links) or any(
            name not in node.consumes and not name.startswith(RESERVED_PREFIX)
            for name in step.names()
        ):
            reason = "A verifier's only parents and fields are those that the plan declares."
            yield Breach("plan-verifier-inputs", reason)


def _may_be_same(one: Actor, other: Actor) -> bool:
    return one[0] == other[0] and (one[1] == other[1] or not one[1] or not other[1])


def _amount(reported: object) -> float:
    """A cost that makes no sense uses up the budget."""
    if reported is None:
        return 0
    if isinstance(reported, bool) or not isinstance(reported, int | float):
        return math.inf
    return reported if 0 <= reported <= 1e18 else math.inf
