"""Marks name the node that currently holds a role, so that admission need not search the log."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.admission.case import BINDING, CLOSED, HOLDER, REVOCATION, SPENT, STATE
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.store.nodes import Entry
from fednode.store.tables import Transaction

CURRENT_POLICY = "policy"
# The last erasure, if there has been any.
ERASED = "erased"
# Each of these is named by its node's hex id, and lasts until something answers that node.
WAITING = "waiting"
QUEUED = "queued"
CLAIMED = "claimed"


def leave_marks(transaction: Transaction, entry: Entry, approval: Header | None = None) -> None:
    """`approval` is the one that an admitted retry has spent."""
    header = entry.header
    for role, name in marks_read_by_admission(header, approval):
        if role != HOLDER or transaction.marked(role, name) is None:
            transaction.mark(role, name, entry)
    core = header.core
    if core.queued or core.refusal.approvable:
        transaction.mark(QUEUED if core.queued else WAITING, header.ref.id.hex(), entry)
    if core.kind in (kinds.APPROVAL, kinds.DISPATCH, kinds.OUTCOME):
        _answer(transaction, header)


def marks_read_by_admission(header: Header, approval: Header | None) -> Iterator[tuple[str, str]]:
    """Only the first holder of a delegation counts. For the others, the last mark does."""
    core = header.core
    kind = core.kind
    if approval is not None:
        yield SPENT, approval.ref.id.hex()
    if kind in kinds.STEPS and kind != kinds.APPROVAL and core.HasField("under"):
        yield HOLDER, core.lineage
    if kind == kinds.MUTATION:
        yield STATE, core.mutation.field
    elif kind in (kinds.REPLY, kinds.CLOSE):
        yield CLOSED, core.lineage
    elif kind == kinds.BINDING:
        yield BINDING, core.lineage
    elif kind == kinds.POLICY:
        yield CURRENT_POLICY, ""
    elif kind == kinds.REVOCATION:
        yield REVOCATION, core.parents[0].id.hex()


def mark_name(role: str, name: str, lineage: str, policy: bytes) -> str:
    """A citation leaves out what its own step implies."""
    if role in (BINDING, CLOSED, HOLDER):
        return lineage
    return policy.hex() if role == REVOCATION else name


def _answer(transaction: Transaction, header: Header) -> None:
    subject = transaction.find(header.parents[0])
    name = header.parents[0].id.hex()
    if header.core.kind == kinds.APPROVAL:
        transaction.unmark(WAITING, name)
    elif subject is not None and subject.header.core.queued:
        transaction.unmark(QUEUED, name)
        if header.core.kind == kinds.DISPATCH:
            transaction.mark(CLAIMED, name, subject)
        else:
            transaction.unmark(CLAIMED, name)
