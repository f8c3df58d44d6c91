"""Puts the policy's labels on a step, and on a resend or a retry those that its model was given."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fednode.admission.builtin.authority import is_bare_no
from fednode.admission.builtin.policy_labels import is_due
from fednode.admission.case import Case
from fednode.admission.judge import Judge
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.state import POLICY
from fednode.errors import ApprovalOutdated
from fednode.graph.header import Header
from fednode.graph.proposal import name_set
from fednode.partition.query import held
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.v1 import node_pb2 as pb


def add(case: Case, *, is_retry: bool = False) -> None:
    """Until none is due, since one table may look for another's label."""
    core, labels = case.core, case.facts.policy()[1].labels
    # Admission meets the same lack, and refuses the step.
    with suppress(Unavailable):
        while not is_bare_no(case):
            # A decision cites only what it reads, and it asks nothing about a label that is there.
            judge = Judge(replace(case, cited={}))
            due = [one.name for one in labels if is_due(case, one, judge).holds]
            if not due:
                return
            if is_retry:
                raise ApprovalOutdated(
                    f"the policy now gives the step the label {due[0]!r:.200}, "
                    "which it lacked when it was approved"
                )
            core.labels[:] = name_set("a label", [*core.labels, *due])


def repeat(transaction: Transaction, core: pb.Core, model: Header) -> None:
    """By the policy that judged the model, which may no longer be in force."""
    if had := set(model.judged.labels):
        core.labels[:] = sorted({*core.labels, *had.intersection(_declared(transaction, model))})


def are_in_use(transaction: Transaction, models: Sequence[NodeEntry]) -> bool:
    """Then a client that says nothing gets its run's labels, or it could lose the policy's."""
    policy = transaction.marked(POLICY)
    in_force = policy is not None and bool(policy.header.core.policy.labels)
    return in_force or any(_declared(transaction, one.header) for one in models)


def _declared(transaction: Transaction, node: Header) -> Sequence[str]:
    policy = node.judged.decision.policy
    return held(transaction, node.local(policy)).header.core.policy.labels if policy else ()
