"""What can be recorded only once, and by whom."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.admission.case import CLOSED
from fednode.errors import AlreadyRecorded, Forbidden, InvalidInput
from fednode.graph import kinds
from fednode.graph.names import is_delegated
from fednode.partition.caller import OPERATOR, OWNER, Caller
from fednode.store.nodes import Entry
from fednode.store.tables import Transaction
from fednode.v1 import node_pb2 as pb

_ONE_PER_SUBJECT = (kinds.OUTCOME, kinds.DISPATCH, kinds.APPROVAL)


def check_first(
    transaction: Transaction, core: pb.Core, parents: Sequence[Entry], caller: Caller
) -> None:
    if core.kind == kinds.CLOSE:
        _check_close(transaction, core)
    if core.kind not in _ONE_PER_SUBJECT:
        return
    subject = parents[0]
    for kind in dict.fromkeys((core.kind, kinds.OUTCOME)):
        for earlier in transaction.nodes.about(subject.position, kind):
            raise AlreadyRecorded(f"{subject.header.ref} has its {kind}: {earlier.header.ref}")
    if core.kind == kinds.DISPATCH and not subject.header.core.queued:
        raise InvalidInput(f"{subject.header.ref} was not queued, so nobody can claim it")
    if core.kind == kinds.OUTCOME:
        _check_reporter(transaction, core, subject, caller)


def _check_close(transaction: Transaction, core: pb.Core) -> None:
    if is_delegated(core.lineage, core.partition):
        raise InvalidInput("work under a delegation ends with its reply, and is not closed")
    if closed := transaction.marked(CLOSED, core.lineage):
        raise AlreadyRecorded(f"{core.lineage} was closed by {closed.header.ref}")


def _check_reporter(transaction: Transaction, core: pb.Core, step: Entry, caller: Caller) -> None:
    if core.outcome.resolved or core.outcome.status == "retry" or caller.scope == OPERATOR:
        caller.check_operator(core.lineage)
        if not core.outcome.resolved:
            raise InvalidInput("an outcome that an operator gives is marked `resolved`")
    elif caller.scope != OWNER:
        claims = transaction.nodes.about(step.position, kinds.DISPATCH)
        runner = (claims[0] if claims else step).header.core.actor
        if core.actor != runner:
            raise Forbidden(f"only {runner!r}, who runs {step.header.ref}, records its outcome")
