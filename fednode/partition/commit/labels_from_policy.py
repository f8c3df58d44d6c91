"""Puts the policy's labels on a step, and on a resend or a retry those that its model was given."""

from __future__ import annotations

from contextlib import suppress

from fednode.admission.builtin.authority import is_bare_no
from fednode.admission.builtin.policy_labels import is_missing
from fednode.admission.case import Case
from fednode.admission.judge import Judge
from fednode.admission.missing_inputs import Unavailable
from fednode.graph.header import Header
from fednode.graph.proposal import name_set
from fednode.partition.query import held
from fednode.store.transaction import Transaction
from fednode.v1 import node_pb2 as pb


def add(case: Case) -> None:
    """Until none is due, since one table may look for another's label."""
    core, labels = case.core, case.facts.policy()[1].labels
    # Admission meets the same lack, and refuses the step.
    with suppress(Unavailable):
        while labels and not is_bare_no(case):
            judge = Judge(case)
            due = [one.name for one in labels if is_missing(core, one, judge).holds]
            if not due:
                return
            core.labels[:] = name_set("a label", [*core.labels, *due])


def repeat(transaction: Transaction, core: pb.Core, model: Header) -> None:
    """By the policy that judged the model, which may no longer be in force."""
    judged = model.judged
    if judged.labels and judged.decision.policy:
        policy = held(transaction, model.local(judged.decision.policy)).header.core.policy
        core.labels[:] = sorted({*core.labels, *set(judged.labels).intersection(policy.labels)})
