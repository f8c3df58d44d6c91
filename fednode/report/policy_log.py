"""Who set and revoked which policy of a partition, and when."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fednode.graph import kinds
from fednode.graph.names import own_lineage
from fednode.graph.node import Node
from fednode.graph.times import format_time
from fednode.proof.trusted_core.completeness import Completeness
from fednode.proof.trusted_core.evidence import ProvenFacts
from fednode.proof.trusted_core.findings import Findings
from fednode.proof.verification_report import Report
from fednode.report.policy_diff import PolicyDiff, PolicyVersion
from fednode.report.wording import count, in_utc


@dataclass(frozen=True)
class PolicyLog:
    partition: str
    # Its policies and their revocations, oldest first.
    events: Sequence[Node]
    is_whole: bool = True
    # From a bundle: by policy, the steps and refusals shown that it judged. None stands for none.
    judged: Counter[str | None] | None = None

    def differences(self) -> Iterator[tuple[Node, PolicyDiff | None]]:
        """Each event, with how it differs from the policy before it. None for a revocation."""
        previous, seq = PolicyVersion(), 0
        for node in self.events:
            if node.seq != seq:
                previous = PolicyVersion(is_closed=True)
            seq = node.seq + 1
            if node.kind == kinds.REVOCATION:
                yield node, None
            else:
                version = PolicyVersion.of(node.encoded_fields)
                yield node, PolicyDiff.of(previous, version)
                previous = version

    def rows(self) -> Iterator[dict[str, Any]]:
        revoked = {node.parents[0] for node in self.events if node.kind == kinds.REVOCATION}
        policies = [node for node in self.events if node.kind == kinds.POLICY]
        for node, difference in self.differences():
            row: dict[str, Any] = {
                "ref": node.ref,
                "kind": node.kind,
                "time": format_time(node.header.core.time),
                "actor": node.actor,
                "whole_list": self.is_whole,
            }
            if difference is None:
                yield row | {"revokes": node.parents[0], "summary": f"revoked {node.parents[0]}"}
                continue
            may_hold = node == policies[-1] and node.ref not in revoked
            row["summary"] = difference.summary
            row["revoked"] = node.ref in revoked
            row["in_force"] = may_hold and (self.is_whole or None)
            if self.judged is not None:
                row["judged"] = self.judged[node.ref]
            yield row

    def lines(self) -> Iterator[str]:
        in_force = False
        for node, row in zip(self.events, self.rows(), strict=True):
            in_force |= bool(row.get("in_force"))
            state = "  [in force]" if row.get("in_force") else ""
            state += "  [revoked]" if row.get("revoked") else ""
            yield f"{in_utc(node.time)}  {node.ref}  by {node.actor or '(no name)'}{state}"
            judged = f"; judged {count(row['judged'], 'shown step')}" if "judged" in row else ""
            yield f"  {row['summary']}{judged}"
        if self.judged and self.judged[None]:
            yield f"No policy judged {count(self.judged[None], 'shown step')} of {self.partition}."
        if self.is_whole and not self.events:
            yield f"{self.partition} has set no policy, so only the built-in rules apply."
        elif self.is_whole and not in_force:
            yield f"{self.partition} revoked its last policy, and refuses every step."

    @property
    def standing(self) -> str:
        """For a list that comes from a bundle."""
        if self.is_whole:
            return f"This is every policy of {self.partition}, as of the bundle's anchor."
        return (
            f"This file does not prove that these are all the policies of {self.partition}. "
            f"Ask it for {own_lineage(self.partition, kinds.POLICY)}."
        )


def logs_in(report: Report, evidence: ProvenFacts) -> list[PolicyLog]:
    """One for each partition of which the bundle shows a policy or a decision."""
    runs, logs = Completeness(evidence, Findings()), []
    for partition in sorted({node.partition for node in report.nodes}):
        lineage = own_lineage(partition, kinds.POLICY)
        own = [node for node in report.nodes if node.partition == partition]
        events = [
            node
            for node in own
            if node.lineage == lineage and node.kind in (kinds.POLICY, kinds.REVOCATION)
        ]
        judged = Counter(made["policy"] or None for node in own if (made := node.decision))
        census = runs.census_of(partition, lineage)
        is_whole = (
            census is not None and census.log not in runs.resumed_at and lineage not in runs.lacking
        )
        if events or judged:
            logs.append(
                PolicyLog(partition, sorted(events, key=lambda one: one.seq), is_whole, judged)
            )
    return logs
