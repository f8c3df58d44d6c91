"""Which closed fields are shown to be erased, and not merely withheld."""

from __future__ import annotations

from fednode.admission.builtin.subjects import addressee, check_erasure
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.proof.verify.evidence import Evidence
from fednode.proof.verify.findings import Findings


def check_erasures(evidence: Evidence, findings: Findings) -> None:
    for ref, node in evidence.nodes.items():
        core = node.header.core
        subject = evidence.nodes.get(node.parents[0]) if core.kind == kinds.ERASURE else None
        if subject is None:
            continue
        try:
            check_erasure(core, subject.header, subject.body())
        except InvalidInput as error:
            findings.invalid("subject", ref, str(error))
            continue
        # A receiver erases only its own copy, which says nothing of what the owner withholds.
        is_copy = addressee(subject.header) == ref.partition and not subject.first_hand
        if is_copy or subject.header.ref.partition == ref.partition:
            subject.erased = subject.erased.union(core.parents[0].takes)
