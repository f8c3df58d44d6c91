"""Finds the approval that makes a proposal a retry, and the refusal whose values it repeats."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.admission.state import DENIED, SPENT
from fednode.errors import (
    NotApproved,
)
from fednode.graph import kinds
from fednode.graph.body import holds_values
from fednode.partition.commit.draft import DraftNode
from fednode.partition.commit.run_labels import check_no_label_gained
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction


def approval_for(
    transaction: Transaction, draft: DraftNode, earlier: NodeEntry | None
) -> NodeEntry:
    """For a proposal that names the refusals that it retries. `earlier` already has its key."""
    # The newest first, since it has the most labels.
    for ref in reversed(draft.retry_of):
        refusal = transaction.find(ref)
        if refusal is None or refusal.header.core.lineage != draft.core.lineage:
            continue
        for approval in transaction.nodes.about(refusal.position, kinds.APPROVAL):
            approval_ref = approval.header.ref
            if earlier is None:
                spent = transaction.marked(SPENT, approval_ref.id.hex())
                if not (spent or transaction.marked(DENIED, ref.id.hex())):
                    return approval
            elif approval_ref in earlier.header.parents:
                return approval
            elif draft.run_labels:
                # The resend of a new attempt, which took the retry's place.
                check_no_label_gained(refusal.header, [earlier.header])
    raise NotApproved(f"no unused approval answers {draft.retry_of[-1]}")


def refusal_retried(
    transaction: Transaction, draft: DraftNode, parents: Sequence[NodeEntry]
) -> NodeEntry | None:
    """The approved refusal with these values. The retry takes its salts, and so its commitment."""
    for parent in parents:
        core = parent.header.core
        if core.kind == kinds.APPROVAL and core.lineage == draft.core.lineage:
            refusal = transaction.find(parent.header.parents[0])
            if (
                refusal is not None
                and refusal.header.core.name == draft.core.name
                and holds_values(transaction.nodes.body(refusal), draft.body.fields)
            ):
                return refusal
    return None
