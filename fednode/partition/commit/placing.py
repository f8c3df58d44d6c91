"""Does for a caller that keeps no state what the SDK's `Run` does: finds parents, and refusals."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fednode.admission.case import Case
from fednode.admission.decide import Ruling
from fednode.admission.state import BINDING
from fednode.graph import kinds
from fednode.graph.body import holds_values
from fednode.graph.envelope import labels_reaching
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage, is_delegated, qualify
from fednode.graph.node import Node
from fednode.graph.refs import Ref
from fednode.partition.approvals.standing import RefusalStanding
from fednode.partition.commit.derive import place
from fednode.partition.commit.draft import DraftNode, DraftParent
from fednode.partition.label_index import labels_of, sources
from fednode.partition.query import held, last_attempt
from fednode.rpc.api_values import MOST_REPEATED, RefusalState
from fednode.sdk.run import keys
from fednode.store.tables.backlog import UNUSED, only_run
from fednode.store.tables.filing import bounds_of
from fednode.store.tables.nodes import Filter, NodeEntry, candidates
from fednode.store.tables.runs import IS_TRANSITION
from fednode.store.transaction import Transaction
from fednode.v1 import node_pb2 as pb

KINDS = kinds.STEPS - {kinds.APPROVAL} | {kinds.CLOSE}

# How many of a run's newest nodes are read for its loose ends, at most.
_LOOK_BACK = 256
# A step is compared with the newest of its name among so many of its run's refusals, and with so
# many that have an unused approval.
_MOST_REFUSALS = 512
_ID = re.compile("[0-9a-f]{64,}")


class EarlierRefusal(NamedTuple):
    refusal: NodeEntry
    standing: RefusalStanding


def attempt_at(
    draft: DraftNode, edges: list[DraftParent], retry_of: Ref | None = None
) -> DraftNode:
    """A copy, since committing a draft changes it."""
    core = pb.Core()
    core.CopyFrom(draft.core)
    return replace(draft, core=core, edges=edges, retry_of=(retry_of,) if retry_of else ())


def follows_run(draft: DraftNode) -> bool:
    return not draft.edges and bool(draft.run_labels)


# The key.


def on_record(transaction: Transaction, draft: DraftNode) -> DraftNode | None:
    """The resend of its key's newest attempt, if it has had one."""
    lineage = draft.core.lineage
    found = last_attempt(lambda key: transaction.by_key(lineage, key), draft.key)
    if found is None:
        return None
    key, earlier = found
    links = _links(earlier.header)
    if not follows_run(draft):
        links = [*draft.edges, *(one for one in links if _is_approval(transaction, one.target))]
    return replace(attempt_at(draft, links), key=key)


def key_after(resend: DraftNode, refusal: NodeEntry, standing: RefusalStanding) -> str | None:
    """None if the refusal stands, as when another call has used its approval."""
    record = refusal.header.core.refusal
    lacked_evaluator = {one.cause for one in record.failures} == {kinds.ABSENT}
    if lacked_evaluator or standing.state in (RefusalState.WAITING, RefusalState.APPROVED):
        return keys.next_attempt(Node(refusal.header), resend.key)
    return None


# The parents.


def loose_ends(transaction: Transaction, lineage: str) -> list[DraftParent]:
    """The run's work that nothing follows yet, so that all of it is among a step's ancestors."""
    work = _recent_work(transaction, lineage)
    if not work:
        return [DraftParent(one) for one in _delegation_of(transaction, lineage)]
    # A late outcome or retry lies in the zone of its step, which the run may have left.
    zone = next((one for one in work if one.core.kind == kinds.ZONE_TRANSITION), work[-1]).core.zone
    followed = {parent for one in work for parent in one.parents}
    in_zone = [one for one in work if one.core.zone == zone]
    ends = [one for one in in_zone if one.ref not in followed]
    # A plan and a topology count a step's parents.
    if not ends or transaction.marked(BINDING, lineage):
        ends = in_zone[:1]
    # Another partition's label travels only by a parent. A transition must then join the zones.
    own, reaching = qualify(transaction.partition, ""), set[str]().union(*map(labels_of, ends))
    for late in (one for one in work if one.core.zone != zone and one.ref not in followed):
        if any(not label.startswith(own) for label in labels_of(late) - reaching):
            ends.append(late)
    return [DraftParent(one.ref) for one in reversed(ends)]


def _recent_work(transaction: Transaction, lineage: str) -> list[Header]:
    """Newest first, back to the last step that took in all before it. A retry does not."""
    work: list[Header] = []
    for node in transaction.newest_work(lineage, _LOOK_BACK):
        work.append(node)
        if node.core.kind != kinds.OUTCOME and not (
            node.parents and _is_approval(transaction, node.parents[-1])
        ):
            return work
    number, size = transaction.nodes.lineage_number(lineage), transaction.frontier.size
    if number is None or transaction.next_seq(lineage) < _LOOK_BACK:
        return work
    newest = transaction.nodes.entries([*transaction.runs.ends(lineage, number, size)])
    work = work or [node for _, node in newest if node.core.kind in kinds.WORK]
    # With no step in sight, only the last transition tells which zone the run is in.
    for position, _ in transaction.runs.newest(number, size, 1, IS_TRANSITION):
        move = transaction.nodes.at(position).header
        if all(one.ref != move.ref for one in work) and any(
            one.core.zone != move.core.zone for one in work
        ):
            work.append(move)
    return work


def _delegation_of(transaction: Transaction, lineage: str) -> Iterator[Ref]:
    partition, digits = transaction.partition, lineage.rpartition("/")[2]
    if is_delegated(lineage, partition) and _ID.fullmatch(digits):
        for table in (transaction.nodes, transaction.foreign):
            for _, node in table.starting_with(digits):
                is_its = delegated_lineage(partition, node.ref.id) == lineage
                if is_its and node.core.kind == kinds.DELEGATION:
                    yield node.ref


def _links(node: Header) -> list[DraftParent]:
    links = zip(node.parents, node.core.parents, strict=True)
    return [DraftParent(ref, tuple(link.takes)) for ref, link in links]


def _is_approval(transaction: Transaction, target: Ref | str) -> bool:
    entry = transaction.find(target) if isinstance(target, Ref) else None
    return entry is not None and entry.position >= 0 and entry.header.core.kind == kinds.APPROVAL


# Earlier refusals.


def refusals_of(
    transaction: Transaction, draft: DraftNode, under_key: NodeEntry | None
) -> list[NodeEntry]:
    """Of this very step, that an approval could admit. Its key's own, and then newest first."""
    core, size = draft.core, transaction.frontier.size
    if not (newest := transaction.newest_refusals(core.lineage, _MOST_REFUSALS)):
        return []
    alike = Filter(size, core.lineage, kinds.REFUSAL, one_run=True, name=core.name)
    positions = [*candidates(transaction.session.all, alike, newest[-1])][-MOST_REPEATED:]
    approved = transaction.marked_between(
        UNUSED, *bounds_of(only_run(core.lineage)), _MOST_REFUSALS
    )
    found = [*approved, *(transaction.nodes.entries(positions) if positions else ())]
    found.sort(key=lambda one: -one.position)
    if under_key is not None:
        found.insert(0, under_key)
    return [
        one
        for one in {one.position: one for one in found}.values()
        if alike.passes(one.header.core)
        and one.header.core.refusal.approvable
        and _has_same_values(transaction, one, draft.body)
        and _is_same_step(transaction, draft, one.header)
    ]


def _has_same_values(transaction: Transaction, refusal: NodeEntry, body: pb.Body) -> bool:
    """The writer fetches a body from elsewhere only if it has the right size."""
    extent = transaction.extents.of(refusal.position)
    if extent is not None and extent.length != body.ByteSize():
        return False
    return holds_values(transaction.nodes.body(refusal), body.fields)


def _is_same_step(transaction: Transaction, draft: DraftNode, refusal: Header) -> bool:
    """Put in the refusal's place, it would be the step that was refused."""
    theirs, ours = pb.Core(), attempt_at(draft, []).core
    theirs.CopyFrom(refusal.judged)
    if ours.kind != theirs.kind or not set(ours.labels) <= set(theirs.labels):
        return False
    parents = [held(transaction, ref).header for ref in refusal.parents]
    place(ours, draft.record, parents, lambda ref: held(transaction, ref).header, theirs.time)
    for core in (ours, theirs):
        for name in ("version", "seq", "time", "parents", "body", "labels", "decision"):
            core.ClearField(name)
        if core.HasField("mutation"):
            core.mutation.policy = b""
    return ours == theirs and (follows_run(draft) or _has_parents(transaction, draft, refusal))


def _has_parents(transaction: Transaction, draft: DraftNode, refusal: Header) -> bool:
    given = []
    for target, takes in draft.edges:
        keyed = isinstance(target, str) and transaction.by_key(draft.core.lineage, target)
        given.append(DraftParent(keyed.header.ref if keyed else target, takes))
    links = _links(refusal)
    added = links[len(given) :]
    return links[: len(given)] == given and (
        bool(draft.run_labels) or all(_is_approval(transaction, one.target) for one in added)
    )


def retry_for(
    transaction: Transaction, draft: DraftNode, asked: Sequence[EarlierRefusal]
) -> DraftNode | None:
    """An approval is for the step as it was refused, and not for one with a further label."""
    own, labels = qualify(transaction.partition, ""), set[str]()
    for carrier in sources(transaction, draft.core.lineage) if draft.run_labels else ():
        labels |= {label for label in labels_of(carrier.header) if label.startswith(own)}
    for refusal, standing in asked:
        if standing.state == RefusalState.APPROVED and labels <= labels_of(refusal.header):
            return attempt_at(draft, _links(refusal.header), refusal.header.ref)
    return None


def refusal_that_holds(
    asked: Sequence[EarlierRefusal], case: Case, ruling: Ruling
) -> NodeEntry | None:
    """A new refusal would ask again after a no, or split the approvals."""
    if not (ruling.failures and ruling.approvable):
        return None
    labels, rules = labels_reaching(case.core, case.parents), {one.rule for one in ruling.failures}
    denied = (one for one, standing in asked if standing.state == RefusalState.DENIED)
    waiting = (
        one
        for one, standing in asked
        if standing.state == RefusalState.WAITING
        and labels <= labels_of(one.header)
        and rules == {failure.rule for failure in one.header.core.refusal.failures}
    )
    return next(denied, None) or next(waiting, None)
