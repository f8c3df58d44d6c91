"""How a node must fit its subject, the first parent. A breach is an error, not a refusal."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.admission.builtin.zones import inherited_zone
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.header import Header, under_of
from fednode.v1 import node_pb2 as pb

REPLY_AS_OUTCOME = {"done": "ok", "refused": "refused", "failed": "failed"}


def check_subject(core: pb.Core, parents: Sequence[Header]) -> None:
    """For the kinds that are about their first parent."""
    kind = core.kind
    place = (core.partition, core.lineage)
    if not parents or (parents[0].core.partition, parents[0].core.lineage) != place:
        raise InvalidInput(f"the first parent of {_a(kind)} is its subject, in the same lineage")
    subject = parents[0]
    if subject.core.kind not in _SUBJECTS[kind]:
        raise InvalidInput(f"{subject.ref} is {_a(subject.core.kind)}, which has no {kind}")
    if kind != kinds.OUTCOME and len(parents) > 1:
        raise InvalidInput(f"{_a(kind)} has one parent")
    if kind in kinds.ANNOTATIONS and (
        core.zone != inherited_zone(core.partition, parents) or under_of(core) != subject.under
    ):
        raise InvalidInput(f"{_a(kind)} takes its zone and its delegation from its subject")
    if kind == kinds.OUTCOME:
        _check_outcome(core, subject, parents[1:])


def check_erasure(core: pb.Core, subject: Header, body: pb.Body | None) -> None:
    if subject.ref.partition != core.partition:
        if subject.core.kind not in kinds.MESSAGES:
            raise InvalidInput("of another partition's nodes, only a message has fields to erase")
    elif subject.core.lineage != core.lineage:
        raise InvalidInput("an erasure belongs in the lineage of its subject")
    if body is not None and not {one.name for one in body.fields}.issuperset(core.parents[0].takes):
        raise InvalidInput("an erasure names a field that its subject does not have")


def addressee(message: Header) -> str | None:
    """The partition that is handed a node's fields."""
    if message.core.kind == kinds.REPLY and message.under is not None:
        return message.under.partition
    return message.core.delegation.to or None


def reply_among(delegation: Header, parents: Sequence[Header]) -> Header | None:
    return next((parent for parent in parents if answers(parent, delegation)), None)


def answers(reply: Header, delegation: Header) -> bool:
    return (
        reply.core.kind == kinds.REPLY
        and reply.under == delegation.ref
        and reply.ref.partition == delegation.core.delegation.to
    )


def _check_outcome(core: pb.Core, step: Header, others: Sequence[Header]) -> None:
    outcome = core.outcome
    if (outcome.step_kind, outcome.step_name or core.name) != (step.core.kind, step.core.name):
        raise InvalidInput("an outcome misnames its step")
    if core.observed != step.core.observed:
        raise InvalidInput("an outcome is observed exactly if its step is")
    if any(other.core.kind == kinds.REFUSAL for other in others):
        raise InvalidInput("an outcome may not cite a refusal")
    if step.core.kind != kinds.DELEGATION:
        return
    reply = reply_among(step, others)
    if reply is None and outcome.status not in ("failed", "retry"):
        raise InvalidInput("a delegation's result is its reply, which must be a parent too")
    if reply is not None and REPLY_AS_OUTCOME[reply.core.reply.status] != outcome.status:
        raise InvalidInput("a delegation's outcome must have the status of its reply")


def _a(kind: str) -> str:
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"


_SUBJECTS = {
    kinds.OUTCOME: kinds.STEPS,
    kinds.DISPATCH: kinds.STEPS,
    kinds.VERIFICATION: frozenset({kinds.OUTCOME}),
    kinds.DIVERGENCE: kinds.STEPS | {kinds.REFUSAL},
    kinds.APPROVAL: frozenset({kinds.REFUSAL}),
    kinds.DENIAL: frozenset({kinds.REFUSAL}),
    kinds.REVOCATION: frozenset({kinds.POLICY, kinds.GRANT}),
}
