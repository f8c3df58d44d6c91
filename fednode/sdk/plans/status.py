"""Where a governed run stands, worked out from its nodes by the fold that admission uses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.node import Node, Refused
from fednode.structure.binding import OPTIONS, PLAN
from fednode.structure.plan.bound import PlanRules
from fednode.structure.plan.progress import DENIED, VERIFIED, PlanProgress


@dataclass(frozen=True)
class PlanStatus:
    """A plan's progress. Each mapping is by node id."""

    states: dict[str, str]
    # Refusals that an approval would admit, and that lack one still.
    waiting: dict[str, str]
    # Steps with no outcome: still at work, or left by a crash.
    in_doubt: dict[str, str]
    # Why each DENIED node was refused, with the name and the note of anyone who denied it.
    denied: dict[str, str]
    # The outside evidence that each successful node still needs.
    owed: dict[str, list[str]]
    outcomes: dict[str, str]

    @property
    def verified(self) -> bool:
        """Whether every node is verified."""
        return all(state == VERIFIED for state in self.states.values())

    @classmethod
    def of(cls, nodes: Iterable[Node], lineage: str) -> Self:
        """Works it out from a whole run's nodes.

        They come from a query, or from the report on a bundle.
        """
        run = sorted((one for one in nodes if one.lineage == lineage), key=lambda one: one.seq)
        if [node.seq for node in run] != list(range(len(run))):
            raise InvalidInput(f"some nodes of {lineage} are missing, so its state is not known")
        if not run:
            raise InvalidInput(f"no node of {lineage} was given")
        progress = bound_rules(run[0]).progress
        for node in run:
            progress.add(node.header)
        return cls.at(progress, {one.parents[0]: one for one in run if one.kind == kinds.DENIAL})

    @classmethod
    def at(cls, progress: PlanProgress, denials: Mapping[str, Node] | None = None) -> Self:
        """`denials` are by their refusals' refs."""
        tracks = progress.tracks
        states = {id: progress.state(id) for id in tracks}
        refusals = {
            id: Refused(Node(no), denial=(denials or {}).get(str(no.ref)))
            for id in tracks
            if states[id] == DENIED and (no := tracks[id].refusal)
        }
        return cls(
            states,
            waiting={
                id: no.refusal.ref
                for id, no in refusals.items()
                if no.approvable and tracks[id].approval is None
            },
            in_doubt={id: str(t.step.ref) for id, t in tracks.items() if t.running and t.step},
            denied={id: no.reason for id, no in refusals.items()},
            owed={
                id: due for id in tracks if progress.succeeded(id) and (due := progress.owed(id))
            },
            outcomes={id: str(t.outcome.ref) for id, t in tracks.items() if t.outcome},
        )


def bound_rules(first: Node) -> PlanRules:
    fields = first.fields
    if first.kind != kinds.BINDING or PLAN not in fields or first.withheld or first.erased:
        raise InvalidInput(
            f"{first.lineage} is not bound to a plan that can be read",
            remedy="Bind a new lineage. In a bundle, reveal the fields `plan` and `options`.",
        )
    return PlanRules(first.name, fields[PLAN], fields.get(OPTIONS, {}))
