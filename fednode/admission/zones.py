"""Only a transition changes a zone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fednode.admission.case import Case, builtin
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.v1 import node_pb2 as pb


def inherited_zone(partition: str, parents: Sequence[Header]) -> str | None:
    """None with no local parent. Empty where they differ, so that no zone is gained by a join."""
    zones = {parent.core.zone for parent in parents if parent.ref.partition == partition}
    if not zones:
        return None
    return zones.pop() if len(zones) == 1 else ""


def starting_zone(core: pb.Core) -> str:
    return core.zone_transition.source if core.kind == kinds.ZONE_TRANSITION else core.zone


def zone_failures(case: Case) -> Iterator[pb.Failure]:
    core = case.core
    inherited = inherited_zone(core.partition, case.parents)
    moves = core.kind == kinds.ZONE_TRANSITION
    if not core.zone or (inherited == "" and not (moves and _has_one_local_parent(case))):
        yield builtin("zone", "Parents in different zones cannot be joined without a transition.")
    elif inherited is not None and inherited != starting_zone(core):
        yield builtin(
            "zone", f"The parents are in zone {inherited!r}, and only a transition changes a zone."
        )
    elif moves and core.zone != core.zone_transition.destination:
        yield builtin("zone", "A transition lies in the zone that it enters.")


def _has_one_local_parent(case: Case) -> bool:
    return sum(parent.ref.partition == case.core.partition for parent in case.parents) == 1
