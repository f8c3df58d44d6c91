"""Steps, outcomes, and the four moves of a delegation."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from typing import Any

import msgspec

from fednode.errors import InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.names import DELEGATED, delegated_lineage
from fednode.graph.node import Node
from fednode.graph.proposal import Proposal, held_labels, ref_of, text_of, with_raw_bytes
from fednode.sdk.client.answers import standing_of
from fednode.sdk.client.client import ask, delegation_at, reply_and_delegation, request_at
from fednode.sdk.peer import Peer
from fednode.sdk.run.outcomes import outcome_for, record_reply
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb
from fednode.web.json_api.reading import row_of
from fednode.web.json_api.requests import (
    NewDelegation,
    NewJob,
    NewLabels,
    NewOutcome,
    NewReply,
    NewResult,
    NewStep,
    ProposalKeys,
)
from fednode.web.json_api.responses import (
    AcceptedJob,
    AdmittedStep,
    JsonRow,
    OutcomeSoFar,
    StoredRef,
)

# The newest steps that were admitted, each with its `sending`. One that is forgotten is in doubt.
_SENDINGS: deque[str] = deque(maxlen=4096)


def step(peer: Peer, new: NewStep) -> AdmittedStep:
    """Asks whether a step may run. Run it only after a 201."""
    flags = {"queued": bool(new.queued), "observed": bool(new.observed)}
    return _admit(peer, new, new.kind, new.lineage, new.name, record=new.record, **flags)


def outcome(peer: Peer, new: NewOutcome, fields: list[pb.Field]) -> StoredRef:
    """Records how a step ended. Sending the same again is safe."""
    ended, labels = _step_named(peer, new), held_labels(new.labels or ())
    also = new.inside or ()
    wire = outcome_for(
        ended, new.status or "ok", also=also, actor=new.actor, labels=labels
    ).encode()
    wire.observed, wire.peer_places = ended.observed, True
    wire.fields.extend(fields)
    return StoredRef(ref=peer.send([wire])[0].admitted().ref)


def label(peer: Peer, new: NewLabels) -> StoredRef:
    """Labels a running step's result. Its outcome gets the labels, whoever records that."""
    request = api.LabelResultRequest(step=ref_of(new.step), labels=held_labels(new.labels))
    peer.endpoint.call(request, api.LabelResultResponse)
    return StoredRef(ref=request.step)


def delegation(peer: Peer, new: NewDelegation) -> AdmittedStep:
    """Hands work to another partition, or to another agent of this one. Pass it the `ref`."""
    record = {"to": new.to, "actor": new.delegate, "scope": new.scope, "expires": new.expires}
    return _admit(peer, new, kinds.DELEGATION, new.lineage, new.name, record=record)


def job(peer: Peer, new: NewJob) -> AcceptedJob:
    """Accepts a delegation. Gives its proven fields, and the lineage for the work's steps."""
    request = request_at(peer, new.delegation)
    return AcceptedJob(lineage=_lineage_under(peer, request), request=row_of(request))


def reply(peer: Peer, new: NewReply) -> AdmittedStep:
    """Ends delegated work. Only these fields reach the delegator."""
    request = delegation_at(peer, new.delegation)
    lineage, record = _lineage_under(peer, request), {"status": new.status or "done"}
    return _admit(peer, new, kinds.REPLY, lineage, request.name, record=record)


def result(peer: Peer, new: NewResult) -> JsonRow:
    """Records a reply as its delegation's outcome. `record.status` is ok, refused or failed."""
    return row_of(record_reply(peer, *reply_and_delegation(peer, new.ref)).admitted())


def _admit(
    peer: Peer, new: ProposalKeys, kind: str, lineage: str, name: str, **more: Any
) -> AdmittedStep:
    proposal = Proposal(
        kind,
        lineage,
        name,
        # Many clients write a list that was never set as [], which must not shed the run's labels.
        parents=msgspec.to_builtins(new.parents) or None,
        fields=with_raw_bytes(new.fields or {}, new.encodings or {}),
        key=new.key,
        actor=new.actor or _delegate_in(peer, lineage),
        zone=new.zone,
        labels=new.labels,
        share_with=new.share_with,
        predicate=msgspec.to_builtins(new.predicate),
        clears=new.clears,
        under=new.under,
        idempotent=bool(new.idempotent),
        run_labels=new.run_labels,
        **more,
    )
    wire = proposal.encode()
    wire.peer_places = True
    committed = peer.send([wire])[0]
    if committed.denial is not None:
        # The receipt's may only repeat a person's, which has the note.
        raise committed.refused().with_denial(standing_of(peer, committed.node.ref).denial)
    node = committed.admitted()
    ended = peer.get(node).outcome if committed.replayed else None
    so_far = None if ended is None else OutcomeSoFar(ref=ended["ref"], status=ended["status"])
    admitted = AdmittedStep(ref=node.ref, replayed=committed.replayed, outcome=so_far)
    if new.sending and not committed.replayed:
        _SENDINGS.append(f"{new.sending} {node.ref}")
    elif new.sending and f"{new.sending} {node.ref}" in _SENDINGS:
        admitted["same_sending"] = True
    return admitted


def _step_named(peer: Peer, new: NewOutcome) -> Node:
    if new.step and not (new.lineage or new.key):
        return peer.get(new.step)
    if new.step or not (new.lineage and new.key):
        raise InvalidInput("an outcome names its step by `step`, or by `lineage` and `key`")
    lineage, key = text_of("lineage", new.lineage), text_of("key", new.key)
    for node in ask(peer, lineage=lineage, key=key, last_attempt=True, headers_only=True):
        return node
    raise NotFound(
        f"no step of {lineage} has the key {key!r:.200}",
        remedy="Give the lineage and the key that the step was sent with.",
    )


def _lineage_under(peer: Peer, request: Node) -> str:
    return delegated_lineage(peer.partition, request.header.ref.id)


def _delegate_in(peer: Peer, lineage: str) -> str | None:
    """The default actor of delegated work, as in a `Job`."""
    digits = lineage.removeprefix(f"{peer.partition}/{DELEGATED}/")
    # The peer says what is wrong with a lineage that has no delegation.
    with suppress(InvalidInput, NotFound):
        if (
            digits != lineage
            and (request := peer.get(peer.expand(digits))).kind == kinds.DELEGATION
        ):
            return request.header.core.delegation.actor
    return None
