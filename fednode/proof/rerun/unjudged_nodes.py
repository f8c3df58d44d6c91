"""The rules for nodes that no policy judges: each keeps its zone, and fits the node it is about."""

from __future__ import annotations

from fednode.admission.builtin.zones import inherited_zone
from fednode.admission.first_parent import addressee, check_erasure, check_subject
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.limits.meter import check_time
from fednode.proof.trusted_core.evidence import ProvenFacts, Shown
from fednode.proof.trusted_core.findings import Findings


def check_subjects(evidence: ProvenFacts, findings: Findings) -> None:
    for node in evidence.nodes.values():
        check_time()
        if node.header.policy is not None and node.header.kind not in kinds.ABOUT_FIRST_PARENT:
            continue
        parents = list(filter(None, map(evidence.header, node.parents)))
        if node.header.policy is None:
            _check_zone(node, parents, findings)
        if node.header.kind in kinds.ABOUT_FIRST_PARENT:
            _check_subject(node, parents, findings)


def check_erasures(evidence: ProvenFacts, findings: Findings) -> None:
    """Also notes which closed fields are shown to be erased, and not merely withheld."""
    for ref, node in evidence.nodes.items():
        subject = evidence.nodes.get(node.parents[0]) if node.header.kind == kinds.ERASURE else None
        if subject is None:
            continue
        core = node.header.core
        try:
            check_erasure(core, subject.header, subject.body())
        except InvalidInput as error:
            findings.invalid("subject", ref, str(error))
            continue
        # A receiver erases only its own copy, which says nothing of what the owner withholds.
        is_copy = addressee(subject.header) == ref.partition and not subject.first_hand
        if is_copy or subject.header.ref.partition == ref.partition:
            subject.erased = subject.erased.union(core.parents[0].takes)


def _check_zone(node: Shown, parents: list[Header], findings: Findings) -> None:
    """What no gate judges must not carry its children into another zone."""
    core = node.header.core
    if core.kind == kinds.BINDING and (core.seq or node.parents):
        findings.invalid("unbound", node.header.ref, "a binding is not the first node of its run")
    inherited = inherited_zone(core.partition, parents)
    if len(parents) == len(node.parents) and inherited not in (None, core.zone):
        findings.invalid("zone", node.header.ref, "a node changes zone, and is no transition")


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
