"""A policy's outline must fit its tables, and follow from the policy before it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import Table
from fednode.admission.policy_fields import PolicyFields
from fednode.errors import BadPolicy, Malformed
from fednode.graph import kinds
from fednode.graph.tallies import carried_over
from fednode.proof.trusted_core.evidence import Shown
from fednode.proof.trusted_core.findings import Findings
from fednode.v1 import node_pb2 as pb


def check_outline(policy: Shown, before: dict[str, pb.Total] | None, findings: Findings) -> None:
    """`before` are the totals that were in force, or None if a policy may be left out."""
    core, ref = policy.header.core, policy.header.ref
    totals = core.policy.totals[:]
    if before is not None and carried_over(totals, before) != totals:
        message = "a policy misstates since when one of its totals has run"
        findings.invalid("policy-outline", ref, message)
    try:
        tables = list(PolicyFields(policy.body()).tables())
    except (Unavailable, BadPolicy, Malformed):
        # Each decision under it has a gap for that.
        return
    if not _fits(core, tables):
        findings.invalid("policy-outline", ref, "a policy's header does not outline its tables")


def _fits(core: pb.Core, tables: Sequence[Table]) -> bool:
    # A value that is not text does not compile, and here it only has to be hashable.
    totals = Counter(
        (str(one.get("name")), str(one.get("per", kinds.PER_PARTITION)), str(one.get("window", "")))
        for one in (table.values for table in tables if table.kind == "total")
    )
    labels = {str(table.values.get("name")) for table in tables if table.kind == "label"}
    return (
        totals == Counter((one.name, one.per, one.window) for one in core.policy.totals)
        and labels == {*core.policy.labels}
        and (core.HasField("policy") or not any(map(_has_terms, tables)))
    )


def _has_terms(table: Table) -> bool:
    values = table.values
    return values.get("approvals", 1) != 1 or "approver" in values or "approval_expires" in values
