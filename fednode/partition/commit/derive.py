"""Completes a draft's core with all that its parents imply: zone, delegation and typed record."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fednode.admission.builtin.authority import offered
from fednode.admission.builtin.zones import inherited_zone
from fednode.admission.first_parent import REPLY_AS_OUTCOME, check_subject, reply_among
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.header import Header, under_of
from fednode.graph.names import DEFAULT_ZONE, check_name
from fednode.graph.proposal import name_set
from fednode.graph.refs import Ref
from fednode.graph.user_input import parse_time_from
from fednode.partition.commit import proposal_records
from fednode.v1 import node_pb2 as pb


def place(
    core: pb.Core,
    record: proposal_records.Record,
    parents: Sequence[Header],
    header_of: Callable[[Ref], Header],
    proposed_at: int,
) -> None:
    """`proposed_at` is the time from which an expiry such as `1h` counts."""
    partition, kind = core.partition, core.kind
    offers = offered(partition, core.lineage, parents)
    if kind in kinds.ANNOTATIONS:
        _follow_subject(core, parents)
    elif len(offers) == 1 and not core.HasField("under"):
        core.under.CopyFrom(next(iter(offers)).link(partition))
    named = under_of(core)
    under = named if named in offers else None
    if kind == kinds.CLOSE and named != under:
        raise InvalidInput("no parent acts under the delegation that `under` names")
    inherited = inherited_zone(partition, parents)

    match record:
        case _ if kind not in kinds.WITH_RECORD:
            pass
        case proposal_records.TransitionRecord():
            _place_transition(core, record, inherited)
        case proposal_records.DelegationRecord():
            held = pb.Delegation(scope=["*"]) if under is None else header_of(under).core.delegation
            _place_delegation(core, record, held, proposed_at)
        case proposal_records.ReplyRecord():
            _place_reply(core, record, under)
        case proposal_records.OutcomeRecord():
            _place_outcome(core, record, parents)
        case proposal_records.MutationRecord():
            core.mutation.field = check_name("a governed field", record.field or core.name)
            core.mutation.prior = _own_id(core, "prior", record.prior)
            core.mutation.policy = _own_id(core, "policy", record.policy)
        case proposal_records.VerificationRecord():
            core.verification.status = record.status
            core.verification.evidence.extend(name_set("evidence", record.evidence))
        case proposal_records.CloseRecord():
            core.close.status = check_name("a status", record.status)
    if not core.zone:
        core.zone = DEFAULT_ZONE if inherited is None else inherited
    elif kind == kinds.CLOSE and inherited not in (None, core.zone):
        raise InvalidInput("a close takes its zone from its parents")
    if kind in kinds.ABOUT_FIRST_PARENT:
        check_subject(core, parents)


def _follow_subject(core: pb.Core, parents: Sequence[Header]) -> None:
    if not parents:
        raise InvalidInput(f"this {core.kind} needs its step as its first parent")
    subject = parents[0]
    core.actor = core.actor or subject.core.actor
    if subject.under is not None and not core.HasField("under"):
        core.under.CopyFrom(subject.under.link(core.partition))


def _place_transition(
    core: pb.Core, record: proposal_records.TransitionRecord, inherited: str | None
) -> None:
    destination = record.destination or core.zone
    if not destination or core.zone not in ("", destination):
        raise InvalidInput("a zone transition names one destination, in its record or as its zone")
    core.zone = core.zone_transition.destination = check_name("a zone", destination)
    source = record.source or (DEFAULT_ZONE if inherited is None else inherited)
    core.zone_transition.source = source and check_name("a zone", source)


def _place_delegation(
    core: pb.Core, record: proposal_records.DelegationRecord, held: pb.Delegation, proposed_at: int
) -> None:
    terms = core.delegation
    terms.to = record.to or core.partition
    if record.actor:
        terms.actor = check_name("an actor", record.actor)
    terms.scope.extend(held.scope if record.scope is None else name_set("a glob", record.scope))
    if record.expires is None:
        terms.expires = held.expires
    else:
        # Zero would mean never.
        terms.expires = max(parse_time_from(record.expires, proposed_at), 1)


def _place_reply(core: pb.Core, record: proposal_records.ReplyRecord, under: Ref | None) -> None:
    core.reply.status = record.status
    if under is not None and under.partition != core.partition:
        core.audience[:] = name_set("a partition", [*core.audience, under.partition])


def _place_outcome(
    core: pb.Core, record: proposal_records.OutcomeRecord, parents: Sequence[Header]
) -> None:
    step = parents[0]
    if step.core.kind == kinds.REFUSAL:
        raise InvalidInput(
            f"the step {step.core.name!r} is refused, so it has no outcome",
            remedy="Commit a step, run it only if it is admitted, and then commit its outcome.",
        )
    reply = reply_among(step, parents[1:])
    implied = "ok" if reply is None else REPLY_AS_OUTCOME[reply.core.reply.status]
    core.outcome.status = record.status or implied
    core.outcome.step_kind = step.core.kind
    core.outcome.resolved = record.resolved
    if step.core.name != core.name:
        core.outcome.step_name = step.core.name


def _own_id(core: pb.Core, what: str, text: str | None) -> bytes:
    if not text:
        return b""
    ref = Ref.parse(text)
    if ref.partition != core.partition or len(ref.id) != len(core.body):
        raise InvalidInput(f"a mutation's {what} is a node of {core.partition}, and {ref} is not")
    return ref.id
