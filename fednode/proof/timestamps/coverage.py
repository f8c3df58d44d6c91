"""What a bundle's timestamps prove. With no root named, they are not even parsed."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from fednode.errors import BadProof, Untrusted
from fednode.graph.limits.meter import check_time
from fednode.graph.refs import Ref
from fednode.proof.timestamps.tokens import check_token
from fednode.proof.timestamps.unsupported import UnsupportedToken
from fednode.proof.trusted_core.evidence import ProvenFacts, Section
from fednode.proof.trusted_core.findings import Findings
from fednode.proof.verification_report import Timestamp
from fednode.tlog.checkpoint import Checkpoint

if TYPE_CHECKING:
    from cryptography.x509 import Certificate


def check_timestamps(
    evidence: ProvenFacts, roots: Sequence[Certificate], findings: Findings
) -> list[Timestamp]:
    if not roots:
        return []
    times: dict[Checkpoint, datetime] = {}
    strangers: dict[Checkpoint, tuple[str, str]] = {}
    for section in evidence.sections:
        head = section.heads[0].checkpoint
        for stamped, token in section.tokens:
            check_time()
            try:
                time = check_token(token, stamped.text, roots)
            except BadProof as error:
                findings.invalid("timestamp", None, f"{_name(head)}: {error}")
                return []
            except UnsupportedToken as error:
                strangers[head] = "timestamp-unsupported", str(error)
            except Untrusted as error:
                strangers[head] = "timestamp-authority", str(error)
            else:
                times[head] = min(time, times.get(head, time))
    anchors = (one.heads[0].checkpoint for one in evidence.sections if one.census is not None)
    lacking = [head for head in dict.fromkeys(anchors) if head not in times]
    for head in lacking:
        if head in strangers:
            code, why = strangers[head]
            findings.insufficient(code, None, f"{_name(head)}: {why}")
        else:
            findings.insufficient("no-timestamp", None, f"{_name(head)} has no timestamp")
    if not lacking:
        dated = [one for one in evidence.sections if one.heads[0].checkpoint in times]
        for ref in _undated(dated, evidence):
            findings.insufficient("no-timestamp", ref, "no timestamp covers the node")
    return [Timestamp(head.origin, head.size, time) for head, time in times.items()]


def _undated(dated: Sequence[Section], evidence: ProvenFacts) -> list[Ref]:
    """A header holds the hashes of its parents and its delegation, so its time bounds theirs."""
    covered = {ref for section in dated for ref in section.shown}
    pending = list(covered)
    while pending:
        node = evidence.nodes[pending.pop()]
        for ref in (*node.parents, node.header.under):
            if ref is not None and ref in evidence.nodes and ref not in covered:
                covered.add(ref)
                pending.append(ref)
    return [ref for ref in evidence.nodes if ref not in covered]


def _name(head: Checkpoint) -> str:
    return f"the anchor of {head.origin} at size {head.size:,}"
