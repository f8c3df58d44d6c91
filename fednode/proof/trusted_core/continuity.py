"""Whether a bundle follows on from what came before: older anchors, older generations, a time."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from fednode.proof.trusted_core.evidence import ProvenFacts, Section
from fednode.proof.trusted_core.findings import Findings
from fednode.proof.trusted_core.periods import openings
from fednode.tlog.checkpoint import Checkpoint
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import log_origin


def generation_name(generation: int) -> str:
    """The name of the `recovery` node with which a generation carries on."""
    return f"generation {generation}"


def final_heads(federation: Federation, partition: str, generation: int) -> list[Checkpoint]:
    """Where the manifest says that each earlier generation of the log ended."""
    earlier = (log_origin(partition, number) for number in range(1, generation))
    return [heads[-1] for heads in map(federation.recorded_heads, earlier) if heads]


def has_gap(section: Section, federation: Federation) -> int:
    """The last earlier generation that held entries which this one is not shown to hold, or 0."""
    head = section.heads[0]
    for number in range(head.generation - 1, 0, -1):
        for end in federation.recorded_heads(log_origin(head.partition, number))[-1:]:
            if end.size and section.root_at(end.size) != end.root:
                return number
    return 0


def check_since(kept: VerifiedHead, evidence: ProvenFacts, findings: Findings) -> None:
    """Each anchor of that partition must extend the one that the auditor kept."""
    what = f"the anchor of {kept.origin} at size {kept.size:,}"
    log = evidence.logs.get(kept.origin)
    if log is not None and log.roots.get(kept.size, kept.root) != kept.root:
        findings.invalid("fork", None, f"the bundle's history differs from {what}", kept.partition)
        return
    sections = [one for one in evidence.sections if one.log.partition == kept.partition]
    earlier = openings(evidence)
    anchored = [one for one in sections if one.census is not None and one not in earlier]
    shortfalls = [found for one in anchored if (found := _shortfall(one, kept, what))]
    if not anchored:
        shortfalls.append(("not-extended", f"the bundle has no anchor to follow {what}"))
    for code, message in shortfalls:
        note = findings.gap if code == "generation-gap" else findings.insufficient
        note(code, None, message, kept.partition)
    if all(code == "generation-gap" for code, _ in shortfalls):
        heads = {kept.checkpoint, *(one.heads[0].checkpoint for one in anchored)}
        _check_tied(sections, heads, evidence, findings, what)


def _shortfall(section: Section, kept: VerifiedHead, what: str) -> tuple[str, str] | None:
    head, root = section.heads[0], section.root_at(kept.size)
    if (head.generation, head.size) < (kept.generation, kept.size):
        return "too-old", f"the bundle's anchor is older than {what}"
    if root == kept.root:
        return None
    if root is not None or head.size < kept.size:
        return "generation-gap", f"{head.origin} does not contain all that was under {what}"
    return "not-extended", f"nothing shows that it extends {what}"


def _check_tied(
    sections: Sequence[Section],
    heads: set[Checkpoint],
    evidence: ProvenFacts,
    findings: Findings,
    what: str,
) -> None:
    """Or a section with no census could bring in nodes from another history."""
    tied = {
        ref
        for section in sections
        if any(head.checkpoint in heads for head in section.heads)
        for ref in section.shown
    }
    # Another owner took these under a head of that time, and has no proof to give for it.
    taken = {
        parent
        for ref, node in evidence.nodes.items()
        for parent in node.parents
        if parent.partition != ref.partition
    }
    for ref in dict.fromkeys(ref for one in sections for ref in one.shown if ref not in tied):
        if ref in taken:
            findings.gap("not-extended", ref, what)
        else:
            message = f"nothing shows that the node is on the history of {what}"
            findings.insufficient("not-extended", ref, message)


def check_age(as_of: datetime | None, not_before: datetime, findings: Findings) -> None:
    if as_of is None:
        findings.insufficient("too-old", None, "no witness says when this was still the newest")
    elif as_of < not_before:
        message = f"it dates from {as_of:%Y-%m-%d %H:%M:%S} UTC"
        findings.insufficient("too-old", None, message)
