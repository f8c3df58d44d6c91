"""What the auditor asked for: a node with all its ancestry, or every run under a lineage."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.graph import kinds
from fednode.graph.names import check_lineage, delegated_lineage, is_under
from fednode.graph.refs import Ref, is_meant_as_ref
from fednode.proof.completeness import Completeness, under
from fednode.proof.evidence import Evidence
from fednode.proof.findings import Findings
from fednode.trust.federation import Federation
from fednode.trust.history import prefixes_of

Target = Ref | str


def parse_targets(expect: str | Sequence[str] | None) -> list[Target]:
    texts = [expect] if isinstance(expect, str) else expect or ()
    return [Ref.parse(text) if is_meant_as_ref(text) else check_lineage(text) for text in texts]


def check_ancestry(target: Ref, evidence: Evidence, findings: Findings) -> None:
    seen, pending = {target}, [target]
    while pending:
        ref = pending.pop()
        node = evidence.nodes.get(ref)
        if node is None:
            what = "the expected node" if ref == target else f"an ancestor of {target}"
            findings.insufficient("missing-node", ref, f"{what} is not in the bundle")
            continue
        pending += (parent for parent in node.parents if parent not in seen)
        seen.update(node.parents)


def check_lineage_whole(
    target: str, federation: Federation, runs: Completeness, findings: Findings
) -> set[Ref]:
    """Returns the nodes of the runs that are whole."""
    asked = {partition: partition for partition in federation.partitions_under(target)}
    # A partition that has been removed still answers for what it held.
    asked.update(
        (path, target) for path in prefixes_of(target) if federation.may_hold(path, target)
    )
    unproven = [p for p, lineage in sorted(asked.items()) if runs.census_of(p, lineage) is None]
    for partition in unproven:
        if partition in runs.across_gap:
            message = f"{partition} was recovered, and its new log does not hold all of the old"
            findings.insufficient("generation-gap", None, message)
            continue
        message = f"the bundle has no witnessed census proof of {asked[partition]} from {partition}"
        findings.insufficient("no-census", None, message)
    lacking = under(sorted(runs.lacking), target)
    for lineage in lacking:
        findings.insufficient("incomplete-run", None, runs.lacking[lineage])
    whole = under(sorted(runs.whole), target)
    if not asked:
        findings.insufficient("no-census", None, f"no partition in the manifest owns {target}")
    elif not (whole or lacking or unproven):
        findings.insufficient("no-such-run", None, f"the census proves that {target} has no run")
    _follow_delegations(whole, runs, findings)
    return {header.ref for lineage in whole for header in runs.whole[lineage]}


def answers_any(targets: Sequence[Target], evidence: Evidence) -> bool:
    """A proof of absence is an answer only to someone who asked."""
    return any(
        runs or any(isinstance(t, str) and (is_under(t, top) or is_under(top, t)) for t in targets)
        for section in evidence.sections
        for top, runs in section.listings.items()
    )


def _follow_delegations(start: Sequence[str], runs: Completeness, findings: Findings) -> None:
    seen, pending = set(start), list(start)
    while pending:
        for header in runs.whole[pending.pop()]:
            if header.core.kind != kinds.DELEGATION:
                continue
            work = delegated_lineage(header.core.delegation.to, header.ref.id)
            if work not in runs.whole:
                message = f"the work under a delegation, {work}, is not shown whole"
                findings.unchecked("delegation-not-followed", header.ref, message)
            elif work not in seen:
                seen.add(work)
                pending.append(work)
