"""Where a refusal stands now. The commit path and every client ask here."""

from __future__ import annotations

from dataclasses import dataclass

from fednode.admission.state import CLOSED, DENIED, SPENT
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.rpc.api_values import RefusalState
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables


@dataclass(frozen=True)
class RefusalStanding:
    state: RefusalState
    approvals: list[NodeEntry]
    # The retry, the denial, or the node that ended the run.
    ended_by: NodeEntry | None = None
    given: int = 0
    needed: int = 0


def standing_of(tables: Tables, refusal: NodeEntry) -> RefusalStanding:
    header, nodes = refusal.header, tables.nodes
    if header.core.kind != kinds.REFUSAL or refusal.position < 0:
        raise InvalidInput(f"{header.ref} is not one of this partition's refusals")
    if not header.core.refusal.approvable:
        return RefusalStanding(RefusalState.FINAL, [])
    approvals = nodes.about(refusal.position, kinds.APPROVAL)
    if denial := nodes.marked(DENIED, header.ref.id.hex()):
        return RefusalStanding(RefusalState.DENIED, approvals, denial)
    for approval in approvals:
        if retry := nodes.marked(SPENT, approval.header.ref.id.hex()):
            return RefusalStanding(RefusalState.USED, approvals, retry)
    if end := nodes.marked(CLOSED, header.core.lineage):
        return RefusalStanding(RefusalState.CLOSED, approvals, end)
    if any(field.commitment for field in nodes.body(refusal).fields):
        return RefusalStanding(RefusalState.ERASED, approvals)
    state = RefusalState.APPROVED if approvals else RefusalState.WAITING
    return RefusalStanding(state, approvals, given=len(approvals), needed=1)
