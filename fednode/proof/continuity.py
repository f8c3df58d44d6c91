"""Whether a bundle follows on from what came before: older anchors, older generations, a time."""

from __future__ import annotations

from datetime import datetime

from fednode.proof.evidence import Evidence, Section
from fednode.proof.findings import Findings
from fednode.tlog.checkpoint import Checkpoint
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import log_origin


def final_heads(federation: Federation, partition: str, generation: int) -> list[Checkpoint]:
    """Where the manifest says that each earlier generation of the log ended."""
    earlier = (log_origin(partition, number) for number in range(1, generation))
    return [heads[-1] for heads in map(federation.recorded_heads, earlier) if heads]


def has_gap(section: Section, federation: Federation) -> bool:
    """An earlier generation held entries that this one is not shown to hold."""
    head = section.heads[0]
    ends = final_heads(federation, head.partition, head.generation)
    return any(end.size and section.root_at(end.size) != end.root for end in ends)


def check_since(kept: VerifiedHead, evidence: Evidence, findings: Findings) -> None:
    """Each anchor of that partition must extend the one that the auditor kept."""
    sections = [
        section
        for section in evidence.sections
        if section.log.partition == kept.partition and section.census is not None
    ]
    what = f"the anchor of {kept.origin} at size {kept.size:,}"
    if not sections:
        findings.insufficient("not-extended", None, f"the bundle has no anchor to follow {what}")
    for section in sections:
        head, root = section.heads[0], section.root_at(kept.size)
        if root is not None and root != kept.root and head.origin == kept.origin:
            findings.invalid("fork", None, f"the bundle's history differs from {what}")
        elif (head.generation, head.size) < (kept.generation, kept.size):
            findings.insufficient("too-old", None, f"the bundle's anchor is older than {what}")
        elif root != kept.root:
            message = f"the bundle does not prove that it extends {what}; disclose with --since"
            findings.insufficient("not-extended", None, message)


def check_age(as_of: datetime | None, not_before: datetime, findings: Findings) -> None:
    if as_of is None:
        findings.insufficient("too-old", None, "no witness says when this was still the newest")
    elif as_of < not_before:
        message = f"it is true as of {as_of:%Y-%m-%d %H:%M:%S} UTC, which is too long ago"
        findings.insufficient("too-old", None, message)
