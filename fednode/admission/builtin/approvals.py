"""An approval admits one retry of exactly what was refused."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.admission.case import SPENT, Case, builtin
from fednode.graph import kinds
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
    # A shorter prefix can sign a header that names this lineage, so the partition must match too.
    place = (case.core.partition, case.core.lineage)
    for parent in case.parents:
        core = parent.core
        if core.kind == kinds.APPROVAL and (core.partition, core.lineage) == place:
            refusal = case.facts.header(parent.parents[0])
            if is_retry(case.core, parent, refusal) and not case.cite(SPENT, parent.ref.id.hex()):
                return parent, refusal
    return None


def is_retry(core: pb.Core, approval: Header, refusal: Header) -> bool:
    return _as_proposed(core, approval) == _as_proposed(refusal.judged, approval)


def failed_rules(refusal: Header) -> frozenset[str]:
    return frozenset(failure.rule for failure in refusal.core.refusal.failures)


def _as_proposed(core: pb.Core, approval: Header) -> pb.Core:
    proposed = pb.Core()
    proposed.CopyFrom(core)
    proposed.seq = proposed.time = 0
    proposed.ClearField("decision")
    if proposed.HasField("mutation"):
        proposed.mutation.policy = b""
    del proposed.parents[:]
    proposed.parents.extend(link for link in core.parents if link.id != approval.ref.id)
    return proposed
