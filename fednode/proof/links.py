"""Checks each shown node against the parents that are shown."""

from __future__ import annotations

from fednode.admission.annotations import check_subject
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.envelope import envelope_of
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.proof.evidence import Evidence, Shown
from fednode.proof.findings import Findings

_ONE_A_SUBJECT = (kinds.OUTCOME, kinds.DISPATCH, kinds.APPROVAL)


def check_links(evidence: Evidence, governed: set[Ref], findings: Findings) -> set[Ref]:
    """Gives each step its outcome, and returns the parents that are not shown.

    The cut edges of `governed` nodes are left to the one note on governance.
    """
    missing: set[Ref] = set()
    recorded: set[tuple[str, Ref]] = set()
    for ref, node in evidence.nodes.items():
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
            _check_envelope(header, parents, findings)
        elif ref not in governed:
            findings.unchecked(
                "cut-edge",
                ref,
                f"a parent is not in the bundle, so the envelope is only {ref.partition}'s claim",
            )
        if header.core.kind in kinds.ABOUT_FIRST_PARENT:
            _check_subject(node, parents, findings)
            _attach(node, evidence, recorded, findings)
    return missing


def check_witnesses(evidence: Evidence, required: set[Ref], findings: Findings) -> None:
    """`required` are the nodes that were asked for by name, which get no allowance."""
    for section in evidence.sections:
        partition = section.log.partition
        if section.witnessed and not any(h.quorum and h.has_quorum for h in section.heads):
            message = f"{partition} has no witnesses: its history and its time are its own word"
            findings.unchecked("unwitnessed", None, message)
        elif section.listings and not section.witnessed and not evidence.nodes:
            findings.insufficient("no-quorum", None, f"too few cosigned {partition}'s census")
        assumed = [head.assumed_prefix_of for head in section.heads if head.has_quorum]
        if assumed and all(assumed):
            message = (
                f"the signers of a head of {partition} have since been replaced, and only their "
                "word ties it to the head that the manifest recorded then"
            )
            findings.unchecked("replaced-signers", None, message)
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
            message = f"a foreign parent is signed by {ref.partition}, but not by its witnesses"
            findings.unchecked("unwitnessed-parent", ref, message)
        else:
            message = f"too few of {ref.partition}'s witnesses cosigned a head that covers the node"
            findings.insufficient("no-quorum", ref, message)


def _check_envelope(header: Header, parents: list[Header], findings: Findings) -> None:
    try:
        if envelope_of(header.core, header.core_bytes, parents) != header.envelope:
            findings.invalid(
                "envelope", header.ref, "the envelope does not follow from the parents"
            )
    except InvalidInput as error:
        findings.invalid("envelope", header.ref, str(error))


def _check_subject(node: Shown, parents: list[Header], findings: Findings) -> None:
    core = node.header.core
    if len(parents) == len(node.parents):
        try:
            check_subject(core, parents)
        except InvalidInput as error:
            findings.invalid("subject", node.header.ref, str(error))
    elif parents and parents[0].ref == node.parents[0]:
        # Only an outcome has other parents. It is shown on its step, so this much must hold.
        step, outcome = parents[0].core, core.outcome
        claimed = kinds.OUTCOME, outcome.step_kind, outcome.step_name or core.name, step.lineage
        if claimed != (core.kind, step.kind, step.name, core.lineage):
            findings.invalid("subject", node.header.ref, "a node does not fit its subject")


def _attach(
    node: Shown, evidence: Evidence, recorded: set[tuple[str, Ref]], findings: Findings
) -> None:
    kind, subject = node.header.core.kind, node.parents[0]
    if kind in _ONE_A_SUBJECT and (kind, subject) in recorded:
        findings.invalid("recorded-twice", node.header.ref, f"{subject} has a second {kind}")
    recorded.add((kind, subject))
    if kind == kinds.OUTCOME and subject in evidence.nodes:
        evidence.nodes[subject].outcome = node.header
