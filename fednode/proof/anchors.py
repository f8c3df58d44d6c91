"""Reading an anchor's file, and checking it on its own, with the same four verdicts as a bundle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from fednode.errors import (
    BadFile,
    BadProof,
    BadSignature,
    Malformed,
    NotFound,
    RetiredKey,
    Untrusted,
)
from fednode.files import StrPath, read_bytes
from fednode.graph.times import SECOND, to_datetime
from fednode.graph.validate import MAX_TIME
from fednode.proof.trusted_core.findings import INSUFFICIENT, INVALID, UNTRUSTED, VERIFIED
from fednode.proof.trusted_core.framing import MAGIC
from fednode.proof.verification_report import Finding, Report
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.merkle import EMPTY_ROOT, SubtreeReader, range_root
from fednode.tlog.note import MAX_SIGNATURES, Note, is_signature, saved_lines
from fednode.tlog.proving import consistency_proof
from fednode.trust.federation import Federation, naming
from fednode.trust.heads import VerifiedHead

# Gives the tree under a head, tied to its root. A missing part is NotFound, a false one BadProof.
Trees = Callable[[Checkpoint], SubtreeReader]


def read_anchor(path: StrPath) -> bytes:
    """The signed bytes, however the file was saved. It has an anchor's form, but is unverified."""
    note = read_note(path)
    with naming(str(path)):
        Checkpoint.parse(Note.parse(note).text)
    return note


def read_note(path: StrPath) -> bytes:
    """For a caller to which a damaged anchor is a verdict, and not an error."""
    data = read_bytes(path)
    if data.startswith(MAGIC):
        raise BadFile(
            f"{path} is a bundle, not an anchor",
            remedy="Give a file from `fednode anchor create`, or a published checkpoint.",
        )
    return _restore_note(data, path)


def _restore_note(data: bytes, source: object) -> bytes:
    """The signed bytes of a note that a person saved. `Note.parse` says whether it is one."""
    most = 2 * MAX_SIGNATURES
    lines = list(islice(saved_lines(data, source), most + 1))
    if len(lines) > most:
        return data
    if first := next((at for at, line in enumerate(lines) if is_signature(line)), None):
        lines.insert(first, "")
    return "".join(f"{line}\n" for line in lines).encode()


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


def verify_anchor_since(
    note: bytes, older: bytes, federation: Federation, trees: Trees | None
) -> Report:
    """`older` needs no quorum: the log's own signature binds its owner."""
    report = verify_anchor(note, federation)
    if not report.heads:
        return report
    (head,) = report.heads
    try:
        kept = _kept(older, head, federation, trees)
        verdict, finding = _compare(kept, head, trees)
    except Untrusted as error:
        verdict, finding = UNTRUSTED, Finding(error.code, None, f"the older anchor: {error}")
    except (Malformed, BadSignature) as error:
        verdict, finding = INVALID, Finding(error.code, None, f"the older anchor: {error}")
    except BadProof as error:
        message = f"the tiles were altered, or are of another history: {error}"
        verdict, finding = INVALID, Finding(error.code, None, message)
    except NotFound as error:
        verdict, finding = INSUFFICIENT, Finding("not-extended", None, f"no proof: {error}")
    if finding is None:
        return report
    findings = [finding, *report.findings]
    if verdict == INSUFFICIENT:
        return replace(report, verdict=verdict, findings=findings)
    return Report(verdict, findings)


def _kept(
    older: bytes, head: VerifiedHead, federation: Federation, trees: Trees | None
) -> VerifiedHead:
    try:
        return federation.check_head(older)
    except RetiredKey:
        # A retired key's head counts only where a later one is shown to extend it.
        old = Checkpoint.parse(Note.parse(older).text)
        if trees is None or old.origin != head.origin or old.size >= head.size:
            raise
        read = trees(head.checkpoint)
        if range_root(0, old.size, read) != old.root:
            raise
        proof = consistency_proof(old.size, head.size, read)
        return federation.check_head(older, later=head, proof=proof)


def _compare(
    kept: VerifiedHead, head: VerifiedHead, trees: Trees | None
) -> tuple[str, Finding | None]:
    what = f"the anchor of {kept.origin} at size {kept.size:,}"
    if kept.partition != head.partition:
        return INSUFFICIENT, Finding("not-extended", None, f"{what} is of another partition")
    if (head.generation, head.size) < (kept.generation, kept.size):
        return INSUFFICIENT, Finding("too-old", None, f"this anchor is older than {what}")
    if kept.size <= head.size and _root_at(kept.size, head, trees) == kept.root:
        return VERIFIED, None
    if kept.origin == head.origin:
        return INVALID, Finding("fork", None, f"this anchor's history differs from {what}")
    message = f"{head.origin} began after a recovery, and does not contain all of {what}"
    return INSUFFICIENT, Finding("not-extended", None, message)


def _root_at(size: int, head: VerifiedHead, trees: Trees | None) -> bytes:
    if size == head.size:
        return head.root
    if size == 0:
        return EMPTY_ROOT
    if trees is None:
        raise NotFound("the sizes differ, so name the log's tiles with --tiles")
    return range_root(0, size, trees(head.checkpoint))
