"""Indexes each new node, so that nobody need search the log for what is current or what waits.

A mark is a row that gives the node for a role and a name. `fsck` runs this code to check them.
"""

from __future__ import annotations

from collections.abc import Sequence
from sys import maxsize

from fednode.admission.state import CLOSED, SPENT, slots_taken
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.partition.pending import enter, leave
from fednode.partition.query import held
from fednode.store.tables import refusals
from fednode.store.tables.backlog import (
    CLAIMABLE,
    CLAIMED,
    EXPIRING,
    QUEUED,
    RELEASED,
    UNUSED,
    WAITING,
    claimable_marks,
    only_run,
    unused_name,
)
from fednode.store.tables.counts import delegations_from
from fednode.store.tables.filing import bounds_of, name_at
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction

# The last erasure, if there has been any.
ERASED = "erased"


def leave_marks(transaction: Transaction, entry: NodeEntry, parents: Sequence[NodeEntry]) -> None:
    def header_of(ref: Ref) -> Header:
        return held(transaction, ref).header

    headers = (parent.header for parent in parents)
    for role, name in slots_taken(entry.header, headers, header_of, transaction.marked):
        transaction.mark(role, name, entry)
        if role == SPENT:
            # It may have been admitted with too few approvals, once it needed none.
            approval = header_of(entry.header.local(bytes.fromhex(name)))
            stop_waiting(transaction, held(transaction, approval.parents[0]))
    _update_backlog(transaction, entry)
    if entry.header.core.kind == kinds.REFUSAL:
        _count_refusal(transaction, entry)


def _count_refusal(transaction: Transaction, entry: NodeEntry) -> None:
    for name in refusals.count_names(entry.header.core):
        transaction.count(name, 1)
    for rule in refusals.rules_of(entry.header.core):
        if transaction.marked(refusals.FIRST_REFUSAL, rule) is None:
            transaction.mark(refusals.FIRST_REFUSAL, rule, entry)


def _update_backlog(transaction: Transaction, entry: NodeEntry) -> None:
    header = entry.header
    core = header.core
    if core.queued:
        enter(transaction, QUEUED, entry)
        for role, name in _claimable_marks(transaction, entry):
            transaction.mark(role, name, entry)
    elif core.refusal.approvable and transaction.marked(CLOSED, core.lineage) is None:
        enter(transaction, WAITING, entry)
    if core.kind in (kinds.APPROVAL, kinds.DENIAL, kinds.DISPATCH, kinds.OUTCOME):
        _answer(transaction, header)
    elif core.kind in (kinds.REPLY, kinds.CLOSE):
        # No approval can admit a step to a run that has ended.
        bounds = bounds_of(only_run(core.lineage))
        for role in (WAITING, UNUSED):
            for refusal in transaction.marked_between(role, *bounds, maxsize):
                stop_waiting(transaction, refusal)
        for queued in transaction.marked_between(QUEUED, *bounds, maxsize):
            if queued.header.under is not None:
                stop_waiting(transaction, queued)
    elif core.kind == kinds.DELEGATION:
        for step in {step_of(transaction, held(transaction, ref)) for ref in header.parents}:
            transaction.count(delegations_from(step), 1)


def stop_waiting(transaction: Transaction, entry: NodeEntry) -> None:
    """No approver is offered this refusal again, and no worker this step."""
    core = entry.header.core
    if core.refusal.approvable:
        leave(transaction, WAITING, entry)
        transaction.unmark(UNUSED, unused_name(core.lineage, entry.position))
    elif core.queued and entry.position >= 0:
        for role, name in _claimable_marks(transaction, entry):
            transaction.unmark(role, name)
        _unmark_released(transaction, entry)


def mark_released(transaction: Transaction, lineage: str, gap: int) -> None:
    """Workers are offered the steps again that were queued under it before the position `gap`."""
    before = bounds_of(lineage)[0], name_at(lineage, gap)
    for step in transaction.marked_between(QUEUED, *before, maxsize):
        if transaction.marked(*_claimable_marks(transaction, step)[0]) is not None:
            for role, name in _claimable_marks(transaction, step, RELEASED):
                transaction.mark(role, name, step)


def forget_released(transaction: Transaction) -> None:
    """A release does not hold across a later gap."""
    for role in (CLAIMABLE, EXPIRING):
        for step in transaction.marked_between(RELEASED + role, *bounds_of(""), maxsize):
            _unmark_released(transaction, step)


def _unmark_released(transaction: Transaction, step: NodeEntry) -> None:
    marks = _claimable_marks(transaction, step, RELEASED)
    if transaction.marked(*marks[0]) is not None:
        for role, name in marks:
            transaction.unmark(role, name)


def _claimable_marks(
    transaction: Transaction, step: NodeEntry, sort: str = ""
) -> list[tuple[str, str]]:
    core, under = step.header.core, step.header.under
    expires = 0 if under is None else held(transaction, under).header.core.delegation.expires
    return claimable_marks(core.partition, core.lineage, step.position, expires, sort)


def step_of(transaction: Transaction, parent: NodeEntry) -> int:
    """An outcome folds onto its step, so that naming it does not double the bound on fan-out."""
    if parent.position >= 0 and parent.header.core.kind == kinds.OUTCOME:
        return held(transaction, parent.header.parents[0]).position
    return parent.position


def _answer(transaction: Transaction, header: Header) -> None:
    subject = transaction.find(header.parents[0])
    if subject is None:
        return
    if header.core.kind in (kinds.APPROVAL, kinds.DENIAL):
        stop_waiting(transaction, subject)
        refused, at = subject.header.core, subject.position
        if header.core.kind == kinds.APPROVAL and refused.refusal.approvable and at >= 0:
            transaction.mark(UNUSED, unused_name(refused.lineage, at), subject)
    elif subject.header.core.queued:
        leave(transaction, QUEUED, subject)
        stop_waiting(transaction, subject)
        if header.core.kind == kinds.DISPATCH:
            enter(transaction, CLAIMED, subject)
        else:
            leave(transaction, CLAIMED, subject)
