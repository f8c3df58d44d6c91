"""Only a transition changes a zone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fednode.admission.case import Case, builtin
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.v1 import node_pb2 as pb


def inherited_zone(partition: str, parents: Sequence[Header]) -> str | None:
    """None with no local parent. Empty where they differ, so that no zone is gained by a join."""
    zone = None
    for parent in parents:
        if parent.ref.partition == partition:
            zone = parent.core.zone if zone in (None, parent.core.zone) else ""
    return zone


def starting_zone(core: pb.Core) -> str:
    return core.zone_transition.source if core.kind == kinds.ZONE_TRANSITION else core.zone


def zone_failures(case: Case) -> Iterator[pb.Failure]:
    core = case.core
    inherited, start = inherited_zone(core.partition, case.parents), starting_zone(core)
    moves = core.kind == kinds.ZONE_TRANSITION
    if core.kind == kinds.APPROVAL and inherited == core.zone:
        return  # It lies where its refusal does, even between zones.
    if inherited == "" and not moves:
        yield builtin("zone", "Parents in different zones cannot be joined without a transition.")
    elif inherited == "" and start not in _parent_zones(case):
        yield builtin("zone", "The parents are in different zones. Name one of them as the source.")
    elif inherited and inherited != start:
        yield builtin(
            "zone", f"The parents are in zone {inherited!r}, and only a transition changes a zone."
        )
    elif not core.zone or not start:
        yield builtin("zone", "A step lies in a zone, and a transition starts from one.")
    elif moves and core.zone != core.zone_transition.destination:
        yield builtin("zone", "A transition lies in the zone that it enters.")


def zones_left(case: Case) -> list[str]:
    """A transition needs a gate from each of these, so that a join carries nothing past one."""
    move = case.core.zone_transition
    if inherited_zone(case.core.partition, case.parents) != "":
        return [move.source]
    return sorted((_parent_zones(case) - {move.destination}) | ({move.source} - {""}))


def _parent_zones(case: Case) -> set[str]:
    """A parent that lies between zones stands for the zones that meet in it."""
    partition = case.core.partition
    pending = [parent for parent in case.parents if parent.ref.partition == partition]
    seen = {parent.ref for parent in pending}
    zones = set()
    while pending:
        header = pending.pop()
        if header.core.zone:
            zones.add(header.core.zone)
            continue
        for ref in header.parents:
            if ref.partition == partition and ref not in seen:
                seen.add(ref)
                pending.append(case.facts.header(ref))
    return zones
