"""A step has the label of each `[[label]]` that is for it. The peer adds them before it judges."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.admission.case import Case, builtin
from fednode.admission.engines.base import Verdict
from fednode.admission.judge import Judge
from fednode.admission.missing_inputs import Needs, Unavailable
from fednode.admission.policy import LabelTable
from fednode.admission.state import retry_by
from fednode.graph import kinds
from fednode.v1 import node_pb2 as pb

RULE = "label"


def is_missing(core: pb.Core, label: LabelTable, judge: Judge) -> Verdict:
    if core.kind == kinds.APPROVAL or label.name in core.labels:
        return Verdict(False)
    return Verdict(True) if label.when is None else judge.evaluate(label.when)


def is_due(case: Case, label: LabelTable, judge: Judge) -> Verdict:
    missing = is_missing(case.core, label, judge)
    return (
        Verdict(False)
        if (missing.holds or missing.cause) and _was_settled(case, label)
        else missing
    )


def _was_settled(case: Case, label: LabelTable) -> bool:
    """By a retry's refusal. If its approvals could earn it a label, none would ever admit it."""
    reads = frozenset() if label.when is None else label.when.reads.variables
    if reads.isdisjoint({"parents", "envelope"}) or "state" in reads:
        return False
    if case.lacks_local_parent():
        raise Unavailable("a parent that a label reads is absent", Needs.PARENT_READ)
    retry = retry_by(case.core, case.parents, case.facts.header)
    # A refusal that an approval could admit has every label that was due.
    if retry is None or not retry.refusal.core.refusal.approvable:
        return False
    return retry.refusal.judged.decision.policy == case.facts.policy()[0]


def label_failures(case: Case, label: LabelTable, judge: Judge) -> Iterator[pb.Failure]:
    missing = is_due(case, label, judge)
    if missing.holds:
        yield builtin(RULE, f"The step lacks the label {label.name!r}, which the policy gives it.")
    elif missing.cause:
        failure = builtin(RULE, f"The `when` of the label {label.name!r} could not be evaluated.")
        failure.cause = missing.cause
        yield failure
