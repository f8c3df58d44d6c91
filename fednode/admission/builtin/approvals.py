"""An approval admits one retry of exactly what was refused."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.admission.case import Case, builtin
from fednode.admission.state import DENIED, SPENT, approval_retried
from fednode.graph.header import Header
from fednode.v1 import node_pb2 as pb


def approval_failures(case: Case) -> Iterator[pb.Failure]:
    core, refusal = case.core, case.parents[0].core
    if not refusal.refusal.approvable:
        yield builtin("approval", "An approval would not have admitted the refused step.")
    if not core.actor or core.actor == refusal.actor:
        yield builtin("approval", "An approver must be named, and not be the step's own actor.")


def approval_of(case: Case) -> tuple[Header, Header] | None:
    """The unspent approval, and its refusal, of which the candidate is the retry."""
    found = approval_retried(case.core, case.parents, case.facts.header)
    if found and case.cite(DENIED, found[1].ref.id.hex()):
        return None
    return found if found and not case.cite(SPENT, found[0].ref.id.hex()) else None


def failed_rules(refusal: Header) -> frozenset[str]:
    return frozenset(failure.rule for failure in refusal.core.refusal.failures)
