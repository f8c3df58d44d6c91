"""Finds the approvals that make a proposal a retry, and the refusal whose values it repeats."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fednode.admission.builtin.quorum import Quorum, is_revived
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import Policy
from fednode.errors import NotApproved
from fednode.graph import kinds
from fednode.graph.body import holds_values
from fednode.graph.node import record_view
from fednode.partition.approvals.answers import ENDINGS
from fednode.partition.approvals.standing import RefusalStanding, ending_of
from fednode.partition.commit.draft import DraftNode
from fednode.partition.commit.indexing import stop_waiting
from fednode.partition.commit.run_labels import check_no_label_gained
from fednode.rpc.api_values import RefusalState
from fednode.store.tables.backlog import OVERTAKEN
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.v1 import node_pb2 as pb

# A retry in any other state is stored, as a step or as a refusal.
_NOT_APPROVED = (RefusalState.WAITING, RefusalState.USED, RefusalState.DENIED)


def approval_for(
    transaction: Transaction,
    draft: DraftNode,
    earlier: NodeEntry | None,
    standing_of: Callable[[NodeEntry], RefusalStanding],
) -> NodeEntry:
    """For a proposal that names the refusals that it retries. `earlier` already has its key."""
    why = ""
    # The newest first, since it has the most labels.
    for ref in reversed(draft.retry_of):
        refusal = transaction.find(ref)
        if refusal is None or refusal.header.core.lineage != draft.core.lineage:
            continue
        if not (approvals := transaction.nodes.about(refusal.position, kinds.APPROVAL)):
            continue
        if earlier is None:
            standing = standing_of(refusal)
            if standing.state not in _NOT_APPROVED:
                return (standing.counted or approvals)[0]
            lacking = f"has {standing.given} of the {standing.needed} approvals that it needs"
            why = why or f": {ref} {ENDINGS.get(standing.state, lacking)}"
        elif taken := _taken_by(earlier, approvals):
            return taken[0]
        elif draft.run_labels:
            # The resend of a new attempt, which took the retry's place.
            check_no_label_gained(refusal.header, [earlier.header])
    raise NotApproved(f"no unused approval answers {draft.retry_of[-1]}{why}")


def refusal_retried(
    transaction: Transaction, draft: DraftNode, parents: Sequence[NodeEntry]
) -> NodeEntry | None:
    """The approved refusal with these values. The retry takes its salts, and so its commitment.

    A refused step may itself follow an older refusal's approval, so only the newest can be meant.
    """
    found = []
    for parent in parents:
        core = parent.header.core
        if core.kind == kinds.APPROVAL and core.lineage == draft.core.lineage:
            refusal = transaction.find(parent.header.parents[0])
            if (
                refusal is not None
                and refusal.header.core.name == draft.core.name
                and holds_values(transaction.nodes.body(refusal), draft.body.fields)
            ):
                found.append(refusal)
    return max(found, key=lambda one: one.position, default=None)


def attach_approvals(
    draft: DraftNode, parents: list[NodeEntry], standing: RefusalStanding, earlier: NodeEntry | None
) -> None:
    """To name one is to name all that count. After the retry, those are the ones that it spent."""
    for approval in standing.counted if earlier is None else _taken_by(earlier, standing.approvals):
        if all(approval.position != parent.position for parent in parents):
            draft.core.parents.add(id=approval.header.ref.id)
            parents.append(approval)


def check_not_revived(
    draft: DraftNode, parents: Sequence[NodeEntry], standing: RefusalStanding, policy: Policy
) -> None:
    """Admission knows only the step's own time, so it could not tell."""
    if (by_log := standing.quorum) is None:
        return
    refs = {parent.header.ref for parent in parents}
    named = [one for one in by_log.approvals if one.ref in refs]
    ref = by_log.refusal.ref
    by_clock = Quorum(by_log.refusal, draft.body, named, draft.core.time)
    try:
        if is_revived(policy, by_clock, by_log):
            raise NotApproved(f"an approval of {ref} expired before the clock went back")
    except Unavailable as lacking:
        raise NotApproved(f"the approvals of {ref} cannot be checked: {lacking}") from None


def _taken_by(retry: NodeEntry, approvals: Sequence[NodeEntry]) -> list[NodeEntry]:
    by_ref = {one.header.ref: one for one in approvals}
    return [by_ref[ref] for ref in retry.header.parents if ref in by_ref]


# A refusal also waits no longer once a repeat is admitted without it, as under a looser policy.


def still_open(transaction: Transaction, draft: DraftNode) -> list[NodeEntry]:
    """Those that the proposal names, that have not ended, and that are of this very step."""
    nodes = transaction.nodes
    return [
        refusal
        for refusal in filter(None, map(transaction.find, dict.fromkeys(draft.repeats)))
        if is_refusal_of(refusal.header.core, draft.core)
        and ending_of(transaction, refusal, nodes.about(refusal.position, kinds.APPROVAL)) is None
        and holds_values(nodes.body(refusal), draft.body.fields)
    ]


def is_refusal_of(refusal: pb.Core, step: pb.Core) -> bool:
    """As far as headers tell."""
    record = refusal.refusal
    return record.approvable and _call_in(refusal, record.candidate) == _call_in(step, step)


def check_policy_is_new(transaction: Transaction, draft: DraftNode, policy: bytes) -> None:
    """A judgement that may leave no record is only for a step whose refusal is on record."""
    refused_by = {one.header.judged.decision.policy for one in still_open(transaction, draft)}
    if not refused_by - {policy}:
        raise NotApproved("no refusal of this step waits from before the policy in force")


def overtake(transaction: Transaction, refusal: NodeEntry, step: NodeEntry) -> None:
    transaction.mark(OVERTAKEN, str(refusal.position), step)
    stop_waiting(transaction, refusal)


def _call_in(node: pb.Core, step: pb.Core) -> tuple[object, ...]:
    # Each attempt may have an expiry and a policy of its own.
    terms = record_view(step) | {"expires": None, "policy": None}
    return node.partition, node.lineage, node.actor, node.name, step.kind, terms
