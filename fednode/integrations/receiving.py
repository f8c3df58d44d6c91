"""What the receiver of a carried ref does: resolve it, and work only from committed fields."""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from fednode.errors import PayloadMismatch, Unlinked
from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.graph.refs import Ref
from fednode.sdk.concurrency import awaitable
from fednode.sdk.peer import Peer
from fednode.sdk.run.job import Job
from fednode.sdk.run.run import Run

# The label of a call that came with no ref, and the part of its lineage that says so.
UNLINKED = "unlinked"
UNLINKED_STEP = "unlinked-call"


@dataclass(frozen=True)
class Call:
    """An incoming call. Work from `fields`, never from the payload, and take steps in `run`."""

    run: Run
    name: str
    fields: dict[str, Any]
    # The reply that is already on record, if this ref has come before.
    replied: Node | None = None

    @property
    def job(self) -> Job | None:
        """The run as a job, which can reply. An unlinked call has nobody to reply to."""
        return self.run if isinstance(self.run, Job) else None


def accept_call(
    peer: Peer,
    ref: str | None,
    name: str,
    payload: Mapping[str, Any],
    *,
    actor: str | None = None,
    allow_unlinked: bool = False,
) -> Call:
    """Proves that `ref` delegates exactly this call to this peer.

    A mismatch gets no reply, so whoever alters a call cannot use up its delegation.
    """
    if ref is None:
        if not allow_unlinked:
            raise Unlinked(f"the call to {name!r:.60} carries no ref")
        return _unlinked(peer, name, payload, actor)
    with peer.accept(ref, actor=actor) as job:
        request = job.request
        # The sender is not known to be the delegator, so the message shows nothing committed.
        if name != request.name or not same_value(request.fields, payload):
            raise PayloadMismatch(f"the call is not the one that {request.ref} delegates")
    replied = next(peer.query(job.lineage, kind=kinds.REPLY), None)
    return Call(job, request.name, request.fields, replied)


def receive_result(
    run: Run, delegation: Node, ref: str | None, payload: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the reply's proven fields, if `ref` and `payload` match it.

    Raises `Declined` if the delegate refused or failed. The true reply is recorded even if the
    carried one differs from it.
    """
    if ref is None:
        raise Unlinked(f"the answer to {delegation.ref} carries no ref")
    claimed = str(Ref.parse(ref))
    # Asking by the delegation leaves no way to pass off the reply to another call.
    outcome = run.receive(delegation)
    if claimed != reply_of(outcome) or not same_value(outcome.fields, payload):
        raise PayloadMismatch(
            f"the answer is not the reply to {delegation.ref}",
            remedy=f"Use the proven fields of {outcome.ref}, and find what changed them.",
        )
    return outcome.fields


aaccept_call = awaitable(accept_call)
areceive_result = awaitable(receive_result, shielded=True)


def reply_of(outcome: Node) -> str:
    """The ref of the reply that a delegation's outcome records."""
    return outcome.parents[-1]


def same_value(committed: object, carried: object) -> bool:
    """Equality of JSON values: true is not 1, and 7.0 is 7 unless rounding changed the number."""
    if isinstance(committed, dict):
        return (
            isinstance(carried, Mapping)
            and committed.keys() == set(carried)
            and all(same_value(value, carried[key]) for key, value in committed.items())
        )
    if isinstance(committed, list):
        return (
            isinstance(carried, Sequence)
            and not isinstance(carried, str | bytes | bytearray)
            and len(committed) == len(carried)
            and all(map(same_value, committed, carried))
        )
    if isinstance(committed, bool) or isinstance(carried, bool):
        return committed is carried
    if isinstance(committed, float) and math.isnan(committed):
        return isinstance(carried, float) and math.isnan(carried)
    if isinstance(committed, Decimal) and isinstance(carried, str | float):
        # A carrier of JSON writes a decimal as text, or as a double if that loses no digit.
        return (
            Decimal(repr(carried)) == committed
            if isinstance(carried, float)
            else carried == str(committed)
        )
    return committed == carried


def _unlinked(peer: Peer, name: str, payload: Mapping[str, Any], actor: str | None) -> Call:
    run = peer.run(f"{peer.partition}/{UNLINKED}/{uuid.uuid4().hex}", actor=actor)
    # Every later step descends from this one, and so has the label.
    with run.step(kinds.PROMPT, UNLINKED_STEP, {"name": name}, labels=[UNLINKED]):
        return Call(run, name, dict(payload))
