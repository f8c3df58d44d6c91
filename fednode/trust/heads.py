"""Which keys vouch for a head.

Invariant: a retired log key never vouches for anything alone. Its thief can sign a false tree of
any size, smaller ones too, so such a head needs the manifest, a quorum or a later head behind it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fednode.errors import RetiredKey, Untrusted
from fednode.tlog.checkpoint import Checkpoint, cosigned_times
from fednode.tlog.keys import VerifierKey, liars_among
from fednode.tlog.note import Note
from fednode.trust.manifest import PartitionEntry


@dataclass(frozen=True, slots=True)
class Term:
    """The stretch of a log, between two recorded heads, that one key and witness set serve."""

    entry: PartitionEntry
    witnesses: Mapping[str, VerifierKey]
    start: Checkpoint | None = None
    end: Checkpoint | None = None

    def covers(self, head: Checkpoint) -> bool:
        after_start = self.start is None or head.size > self.start.size or head == self.start
        return after_start and (self.end is None or head.size < self.end.size or head == self.end)


@dataclass(frozen=True, slots=True)
class VerifiedHead:
    """Made only by `Federation.check_head`.

    `assumed_prefix_of` is set when the signers have since been replaced and nothing but their
    word ties this head to the one that the manifest recorded then.

    `as_of` is the latest time by which a whole quorum still saw this as the newest head.
    By `existed` every witness had seen its tree, with an honest one among a witness's replicas.
    """

    note: Note
    checkpoint: Checkpoint
    partition: str
    generation: int
    cosigned: Mapping[str, int]
    witness_count: int
    quorum: int
    vouched_note: Note
    as_of: int | None
    existed: int | None
    assumed_prefix_of: Checkpoint | None = None

    @property
    def origin(self) -> str:
        return self.checkpoint.origin

    @property
    def size(self) -> int:
        return self.checkpoint.size

    @property
    def root(self) -> bytes:
        return self.checkpoint.root

    @property
    def has_quorum(self) -> bool:
        return len(self.cosigned) >= self.quorum

    @property
    def is_witnessed(self) -> bool:
        return bool(self.quorum) and self.has_quorum


def judge(
    note: Note,
    head: Checkpoint,
    terms: Sequence[Term],
    present: Term | None,
    later: VerifiedHead | None,
) -> VerifiedHead:
    """`present` is the partition's open term, and `later` a head already proven to extend this."""
    signers = {key for key in {term.entry.log_key for term in terms} if note.signed_by(key)}
    if not signers:
        raise Untrusted(f"no key that the manifest lists for {head.origin} signed this head")
    counted = set(signers)
    readings = []
    for term in terms:
        if not term.covers(head) or (later is None and term.entry.log_key not in signers):
            continue
        recorded = term.end is None or head == term.end
        tied = recorded or later is not None
        retired = present is None or present.entry.log_key.public != term.entry.log_key.public
        # Or an owner could dodge its witnesses with a small head from before it had any.
        panel = term if recorded or term.witnesses or present is None or retired else present
        reading = _count(note, head, term, panel, present)
        if retired and not tied and not reading.is_witnessed:
            continue
        if not recorded:
            assumed = term.end if later is None else later.assumed_prefix_of
            reading = replace(reading, assumed_prefix_of=assumed)
        readings.append(reading)
        counted.update(panel.witnesses[name] for name in reading.cosigned)
    if not readings:
        raise _refusal(head, terms, signers)
    # Several terms cover a recorded head. Among equals, the newest speaks.
    best = max(reversed(readings), key=lambda one: (one.is_witnessed, one.has_quorum))
    lines = {line for key in counted for line in note.lines_of(key)}
    vouched = Note(note.text).with_lines([line for line in note.lines if line in lines])
    return replace(best, vouched_note=vouched)


def _count(
    note: Note, head: Checkpoint, term: Term, panel: Term, present: Term | None
) -> VerifiedHead:
    cosigned, seen = {}, []
    for name, key in panel.witnesses.items():
        if times := cosigned_times(note, key):
            cosigned[name] = times[-key.needed]
            seen.append(times[liars_among(len(key.members))])
    return VerifiedHead(
        note=note,
        checkpoint=head,
        partition=term.entry.prefix,
        generation=term.entry.generation,
        cosigned=cosigned,
        witness_count=len(panel.witnesses),
        quorum=panel.entry.quorum,
        vouched_note=note,
        as_of=_as_of(cosigned, panel, present or panel),
        existed=max(seen, default=None),
    )


def _as_of(cosigned: Mapping[str, int], panel: Term, present: Term) -> int | None:
    """A former witness sees no later head, so an honest one that still serves must agree."""
    quorum, liars = panel.entry.quorum, panel.entry.tolerated
    serving = [
        seconds
        for name, seconds in cosigned.items()
        if present.witnesses.get(name) == panel.witnesses[name]
    ]
    if len(cosigned) < quorum or len(serving) <= liars:
        return None
    return min(sorted(cosigned.values())[-quorum], sorted(serving)[-1 - liars])


def _refusal(head: Checkpoint, terms: Sequence[Term], signers: set[VerifierKey]) -> Untrusted:
    what = f"the head of {head.origin} at size {head.size:,}"
    if any(term.end and term.end.size == head.size and term.end != head for term in terms):
        return Untrusted(f"{what} is not the one that the manifest records for that size")
    served = [term for term in terms if term.entry.log_key in signers]
    end = served[-1].end
    if end is not None and head.size > end.size:
        return RetiredKey(f"{what} is signed by a key that was retired at size {end.size:,}")
    if any(term.covers(head) for term in served):
        return RetiredKey(
            f"{what} is signed by a key that has since been retired, "
            "and neither a quorum nor a later head stands behind it"
        )
    return Untrusted(f"{what} is older than the key that signed it")
