"""Checking an anchor on its own, with the same four verdicts as a bundle."""

from __future__ import annotations

from fednode.errors import BadSignature, Malformed, Untrusted
from fednode.graph.shape import MAX_TIME
from fednode.graph.times import SECOND, to_datetime
from fednode.proof.report import INSUFFICIENT, INVALID, UNTRUSTED, VERIFIED, Finding, Report
from fednode.trust.federation import Federation


def verify_anchor(note: bytes, federation: Federation) -> Report:
    try:
        head = federation.check_head(note)
    except Untrusted as error:
        return Report(UNTRUSTED, [Finding(error.code, None, str(error))])
    except (Malformed, BadSignature) as error:
        return Report(INVALID, [Finding(error.code, None, str(error))])
    findings, not_checked = [], []
    if not head.has_quorum:
        short = f"{head.origin} needs {head.quorum} cosignatures, and has {len(head.cosigned)}"
        findings.append(Finding("no-quorum", None, short))
    elif not head.quorum:
        not_checked.append(Finding("unwitnessed", None, f"{head.partition} has no witness"))
    as_of = None if head.as_of is None else to_datetime(min(head.as_of * SECOND, MAX_TIME))
    verdict = INSUFFICIENT if findings else VERIFIED
    return Report(verdict, findings, not_checked, as_of=as_of, anchors=[head], heads=[head])
