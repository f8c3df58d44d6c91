"""A person's answer to a refusal, and the wait for it."""

from __future__ import annotations

from fednode.errors import AlreadyRecorded
from fednode.graph.node import Refused
from fednode.rpc.api_values import RefusalState
from fednode.sdk.client.answers import standing_of, with_totals
from fednode.sdk.peer import Peer
from fednode.web.json_api.requests import NewAnswer, OneRefusal
from fednode.web.json_api.responses import Approvers, StoredRef


def approve(peer: Peer, new: NewAnswer) -> StoredRef:
    """Admits one retry of exactly what was refused."""
    return StoredRef(ref=peer.approve(new.refusal, actor=new.actor, note=new.note).ref)


def deny(peer: Peer, new: NewAnswer) -> StoredRef:
    """Ends a refusal's wait for good. The agent is told the note."""
    return StoredRef(ref=peer.deny(new.refusal, actor=new.actor, note=new.note).ref)


def wait(peer: Peer, asked: OneRefusal) -> Approvers:
    """Waits for a refusal's answer. After a 200, send the step again."""
    answer = peer.wait_for_answer(asked.refusal, timeout=asked.wait)
    standing = standing_of(peer, asked.refusal)
    if not answer or standing.state == RefusalState.DENIED:
        raise with_totals(peer, Refused(peer.get(asked.refusal), denial=standing.denial))
    if standing.state == RefusalState.USED:
        raise AlreadyRecorded(
            f"{asked.refusal} waits no longer, since its step has been admitted",
            remedy="To run that step once more, send it with a new key.",
        )
    return Approvers(approved=True, approvers=[*answer.approvers])
