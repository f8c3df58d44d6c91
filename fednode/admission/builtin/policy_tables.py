"""A step clears a label, delegates or leaves a zone only as the policy's tables allow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fednode.admission.case import builtin
from fednode.admission.policy import Policy
from fednode.graph import kinds
from fednode.v1 import node_pb2 as pb


def table_failures(
    core: pb.Core, policy: Policy, sources: Sequence[str], siblings: int
) -> Iterator[pb.Failure]:
    """`sources` are the zones that a transition leaves."""
    for label in core.clears[:]:
        if policy.clearance_for(label) is None:
            yield builtin("clear", f"The policy has no [[clear]] for the label {label!r}.")
    if core.kind == kinds.DELEGATION and siblings >= (bound := policy.fan_out(core.zone)):
        yield builtin("fan-out", f"A step in this zone makes at most {bound} delegations.")
    for source in sources:
        destination = core.zone_transition.destination
        if policy.gate_for(source, destination) is None:
            yield builtin("gate", f"The policy has no gate from {source!r} to {destination!r}.")
