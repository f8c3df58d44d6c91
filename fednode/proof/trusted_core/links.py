"""Checks each shown node against the parents that are shown, and that it has its witnesses."""

from __future__ import annotations

from collections.abc import Container, Sequence
from contextlib import suppress

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.envelope import envelope_of
from fednode.graph.header import Header
from fednode.graph.limits.meter import check_time
from fednode.graph.names import qualify
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.evidence import ProvenFacts, Shown
from fednode.proof.trusted_core.findings import Findings
from fednode.proof.trusted_core.pages import envelope_fault

_ONE_A_SUBJECT = (kinds.OUTCOME, kinds.DISPATCH)


def check_links(evidence: ProvenFacts, governed: set[Ref], findings: Findings) -> set[Ref]:
    """Gives each step its outcome, and returns the parents that are not shown.

    The cut edges of `governed` nodes are left to the one note on governance.
    """
    missing: set[Ref] = set()
    recorded: set[tuple[str, Ref]] = set()
    for ref, node in evidence.nodes.items():
        check_time()
        header = node.header
        parents = []
        for parent_ref in node.parents:
            parent = evidence.header(parent_ref)
            if parent is None:
                missing.add(parent_ref)
                continue
            parents.append(parent)
            if parent_ref.partition != ref.partition:
                if ref.partition not in parent.core.audience:
                    findings.invalid("audience", ref, f"{parent_ref} was not shared with its child")
            elif not evidence.precedes(parent_ref, ref):
                findings.invalid("parent-order", ref, "a node comes before its parent in the log")
        if len(parents) == len(node.parents):
            if (
                not header.traits.follows_parents
                and (fault := envelope_fault(header, parents)) is not None
            ):
                findings.invalid("envelope", ref, fault)
        else:
            _check_envelope_covers(header, parents, findings)
            if ref not in governed:
                findings.gap("cut-edge", ref)
        if header.kind in kinds.ABOUT_FIRST_PARENT:
            _attach(node, evidence, recorded, findings)
    return missing


def check_witnesses(evidence: ProvenFacts, required: Container[Ref], findings: Findings) -> None:
    """`required` are the nodes that were asked for by name, which get no allowance."""
    for section in evidence.sections:
        partition = section.log.partition
        nodes: Sequence[Ref | None] = section.shown or [None]
        if section.witnessed and not any(h.quorum and h.has_quorum for h in section.heads):
            for shown in nodes:
                findings.gap("unwitnessed", shown, owner=partition)
        elif section.listings and not section.witnessed and not evidence.nodes:
            findings.insufficient("no-quorum", None, owner=partition)
        assumed = [head.assumed_prefix_of for head in section.heads if head.has_quorum]
        if assumed and all(assumed):
            for shown in nodes:
                findings.gap("replaced-signers", shown, owner=partition)
    lacking = [ref for ref, node in evidence.nodes.items() if not node.witnessed]
    if not lacking:
        return
    taken = {
        parent
        for ref, node in evidence.nodes.items()
        if node.witnessed
        for parent in node.parents
        if parent.partition != ref.partition
    }
    for ref in lacking:
        if ref in taken and ref not in required:
            findings.gap("unwitnessed-parent", ref)
        else:
            findings.insufficient("no-quorum", ref)


def _check_envelope_covers(header: Header, parents: list[Header], findings: Findings) -> None:
    """Parents that are absent can only add to what the shown ones give."""
    core, claimed = header.core, header.envelope
    with suppress(InvalidInput):
        least = envelope_of(core, header.core_bytes, parents)
        others = {ref.partition for ref in header.parents} - {core.partition}
        taken = {f"from:{other}" for other in others}.difference(core.clears)
        if (
            least.depth <= claimed.depth
            and {*least.zones} <= {*claimed.zones}
            and {*least.partitions, *others} <= {*claimed.partitions}
            and {*least.labels, *(qualify(core.partition, one) for one in taken)}
            <= {*claimed.labels}
        ):
            return
    findings.invalid("envelope", header.ref, "the envelope drops what a parent gives it")


def _attach(
    node: Shown, evidence: ProvenFacts, recorded: set[tuple[str, Ref]], findings: Findings
) -> None:
    kind, subject = node.header.kind, node.parents[0]
    if kind in _ONE_A_SUBJECT and (kind, subject) in recorded:
        findings.invalid("recorded-twice", node.header.ref, f"{subject} has a second {kind}")
    recorded.add((kind, subject))
    if kind == kinds.OUTCOME and subject in evidence.nodes:
        evidence.nodes[subject].outcome = node.header
