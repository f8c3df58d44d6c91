"""The node that says how a step ended."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fednode.errors import StepFailed
from fednode.graph import kinds
from fednode.graph.fields.values import without_figures
from fednode.graph.node import Node
from fednode.graph.proposal import Proposal
from fednode.sdk.client.client import Client, Committed
from fednode.sdk.run import keys
from fednode.v1 import node_pb2 as pb

_MOST_ERROR_CHARS = 65_536


def outcome_for(
    step: Node,
    status: str | None = None,
    *,
    also: Iterable[str | Node] = (),
    actor: str | None = None,
    labels: Sequence[str] = (),
) -> Proposal:
    """`also` are what fed the result: the steps inside it, or a delegation's reply."""
    return Proposal(
        kinds.OUTCOME,
        step.lineage,
        step.name,
        [step, *also],
        key=keys.outcome(step),
        actor=actor,
        labels=labels,
        record=None if status is None else {"status": status},
    )


def send_outcome(client: Client, outcome: Proposal, fields: Iterable[pb.Field]) -> Node:
    """For fields that are encoded already."""
    wire = outcome.encode()
    wire.fields.extend(fields)
    return client.send([wire])[0].node


def record_reply(client: Client, reply: Node, delegation: Node) -> Committed:
    """The peer gives this outcome the reply's status and fields."""
    return client.send([outcome_for(delegation, also=[reply], actor=delegation.actor).encode()])[0]


def describe(error: BaseException) -> dict[str, str]:
    """The fields of a failed outcome."""
    if isinstance(error, StepFailed):
        return {"error": error.error, "error_type": error.error_type}
    try:
        message = without_figures(str(error))[:_MOST_ERROR_CHARS]
    except Exception:  # The error's own code failed, and the failure must still be recorded.
        message = ""
    kind = type(error)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}:"
    return {"error": message, "error_type": module + kind.__qualname__}
