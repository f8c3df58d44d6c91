"""A step has the label of each `[[label]]` that is for it. The peer adds them before it judges."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.admission.case import builtin
from fednode.admission.engines.base import Verdict
from fednode.admission.judge import Judge
from fednode.admission.policy import LabelTable
from fednode.graph import kinds
from fednode.v1 import node_pb2 as pb

RULE = "label"


def is_missing(core: pb.Core, label: LabelTable, judge: Judge) -> Verdict:
    if core.kind == kinds.APPROVAL or label.name in core.labels:
        return Verdict(False)
    return Verdict(True) if label.when is None else judge.evaluate(label.when)


def label_failures(core: pb.Core, label: LabelTable, judge: Judge) -> Iterator[pb.Failure]:
    missing = is_missing(core, label, judge)
    if missing.holds:
        yield builtin(RULE, f"The step lacks the label {label.name!r}, which the policy gives it.")
    elif missing.cause:
        failure = builtin(RULE, f"The `when` of the label {label.name!r} could not be evaluated.")
        failure.cause = missing.cause
        yield failure
