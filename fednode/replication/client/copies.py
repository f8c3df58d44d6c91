"""Several replicas' copies of one bundle. A liar's could open more, or less, and still be sound.

Invariant: a bundle's records are those that f+1 replicas gave, but for the heads that each replica
hears of or dates at its own time, and the proofs that those heads fix. Such a head has one place,
is verified, and is written anew with only the signatures that count.
"""

from __future__ import annotations

import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import BinaryIO

from fednode.errors import BadProof, FednodeError, Malformed
from fednode.graph.limits.allowance import current, limited
from fednode.proof import bundle
from fednode.proof.asked import expected_of
from fednode.proof.bundle_request import Ask
from fednode.proof.trusted_core.framing import read_records
from fednode.proof.verifier import read_bundle
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.v1 import bundle_pb2 as pb

# Of a section's records, as an honest replica writes them.
_ORDER = ("head", "entry", "inclusion", "census", "history", "prefix", "timestamp", "consistency")
_CHUNK_BYTES = 2**20


@dataclass
class _SectionHeads:
    head: pb.Head
    # Whether honest replicas may give it with other signatures, or give another in its place.
    is_own: bool
    later: pb.Consistency | None = None


@dataclass
class BundleCopy:
    file: BinaryIO
    # The same for all honest replicas' copies as of one anchor.
    meaning: bytes = b""
    digest: bytes = b""
    manifests: list[bytes] = field(default_factory=list)
    sections: list[_SectionHeads] = field(default_factory=list)

    @property
    def anchor(self) -> Checkpoint:
        """It is not verified."""
        if not self.sections:
            raise Malformed("its bundle has no anchor")
        last = self.sections[-1]
        return _checkpoint((last.later or last.head).note)

    def chunks(self) -> Iterator[bytes]:
        self.file.seek(0)
        return iter(lambda: self.file.read(_CHUNK_BYTES), b"")


def read_copy(file: BinaryIO, ask: Ask, said: bytes, *, is_anchor_given: bool) -> BundleCopy:
    """`said` is what came with it, and must be alike too."""
    copy, meaning, whole = BundleCopy(file), hashlib.sha256(_digest(said)), hashlib.sha256()
    place = -1, 0
    file.seek(0)
    for record in read_records(file, current()):
        whole.update(digest := _digest(record.SerializeToString()))
        place = _place_after(place, record)
        if record.HasField("manifest"):
            copy.manifests.append(record.manifest)
        elif record.HasField("head"):
            is_own = bool(record.head.census and (ask.period or not is_anchor_given))
            copy.sections.append(_SectionHeads(record.head, is_own))
        elif record.HasField("consistency"):
            copy.sections[-1].later = record.consistency
        if (part := _common_part(record, copy.sections, ask)) is not None:
            meaning.update(digest if part is record else _digest(part.SerializeToString()))
    meaning.update(copy.anchor.text)
    copy.meaning, copy.digest = meaning.digest(), whole.digest()
    return copy


def alike(copies: Iterable[BundleCopy], liars: int) -> list[BundleCopy]:
    """The newest that f+1 replicas gave, or none."""
    groups = defaultdict(list)
    for copy in copies:
        groups[copy.meaning].append(copy)
    backed = (group for group in groups.values() if len(group) > liars)
    return max(backed, key=lambda group: group[0].anchor.size, default=[])


def best(
    copies: Sequence[BundleCopy], ask: Ask, federation: Federation, files: ExitStack
) -> BundleCopy | None:
    """Of copies that are alike. A liar's is taken only if it proves as much as an honest one's."""
    if len({copy.digest for copy in copies}) == 1:
        return copies[0]
    sound = []
    for copy in copies:
        with suppress(FednodeError):
            heads = _verified_heads(copy, federation.extended(copy.manifests))
            sound.append((_worth(copy, heads, ask, federation), copy, heads))
    if not sound:
        return None
    _, copy, heads = max(sound, key=lambda one: one[0])
    file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.writelines(bundle.encode(_respelt(copy, heads)))
    return replace(copy, file=file)


def plain_note(head: VerifiedHead) -> bytes:
    """The signatures that count, in an order that no replica chose. The log's own come first."""
    note = head.vouched_note
    lines = sorted(note.lines, key=lambda one: (one.name != head.origin, one.name, one.key_id))
    return Note(note.text, tuple(lines)).to_bytes()


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _checkpoint(note: bytes) -> Checkpoint:
    return Checkpoint.parse(Note.parse(note).text)


def _place_after(last: tuple[int, int], record: pb.Record) -> tuple[int, int]:
    """Or the number and the order of a liar's own records could spell a value."""
    kind = record.WhichOneof("record")
    if kind == "head":
        return 0, 0
    if kind == "manifest" and last[0] < 0:
        return last
    if kind in _ORDER and last[0] >= 0:
        place = _ORDER.index(kind), record.prefix.size
        if place > last or (place == last and kind not in ("prefix", "consistency")):
            return place
    raise Malformed("its bundle has a record out of place")


def _common_part(record: pb.Record, sections: list[_SectionHeads], ask: Ask) -> pb.Record | None:
    is_dated = bool(ask.period and sections and sections[-1].head.census)
    match record.WhichOneof("record"):
        case "consistency" if is_dated or not sections[-1].head.census:
            return None
        case "head" | "inclusion" | "census" as kind if is_dated:
            return pb.Record(census=pb.CensusProof(lineage=f"{kind} {record.census.lineage}"))
        case "head" if sections[-1].is_own:
            text = Note.parse(record.head.note).text
            return pb.Record(head=pb.Head(note=text, census=record.head.census))
        case "prefix" if is_dated and record.prefix.size not in ask.since:
            is_of_opening = record.prefix.size == _checkpoint(sections[0].head.note).size
            return None if is_of_opening else record
    return record


def _verified_heads(copy: BundleCopy, federation: Federation) -> list[list[VerifiedHead]]:
    """For each section its head, and any later one. A head of retired keys counts through that."""
    heads = []
    for section in copy.sections:
        if section.later is None:
            heads.append([federation.check_head(section.head.note)])
        else:
            later, proof = federation.check_head(section.later.note), section.later.hashes[:]
            heads.append(
                [federation.check_head(section.head.note, later=later, proof=proof), later]
            )
    return heads


def _worth(
    copy: BundleCopy, heads: list[list[VerifiedHead]], ask: Ask, federation: Federation
) -> tuple[int, ...]:
    every = [head for section in heads for head in section]
    return (
        sum(any(head.has_quorum for head in section) for section in heads),
        -sum(section[0].assumed_prefix_of is not None for section in heads),
        *(_worth_of_period(copy, heads, ask, federation) if ask.period else ()),
        -len(every),
        every[-1].as_of or 0,
        sum(len(head.vouched_note.lines) for head in every),
    )


def _worth_of_period(
    copy: BundleCopy, heads: list[list[VerifiedHead]], ask: Ask, federation: Federation
) -> tuple[int, ...]:
    """The narrowest that covers it. Its proofs are one replica's own, so it is verified whole."""
    expected = expected_of(expect_runs=[str(target) for target in ask.targets])
    copy.file.seek(0)
    # What a liar sends must not use up the limits that the others' copies are held to.
    with limited(asdict(outer.limits) if (outer := current()) else None):
        reading = read_bundle(copy.file, federation)
        if not reading.is_sound:
            raise BadProof("its bundle is not sound")
        report = reading.judge(replace(expected, bounds=ask.period))
    starts = (int(one.start.timestamp()) for one in report.periods if one.start)
    return -len(report.findings), min(starts, default=0), -heads[-1][0].size


def _respelt(copy: BundleCopy, heads: list[list[VerifiedHead]]) -> Iterator[pb.Record]:
    copy.file.seek(0)
    at = -1
    for record in read_records(copy.file):
        if record.HasField("head") and copy.sections[at := at + 1].is_own:
            record.head.note = plain_note(heads[at][0])
        elif record.HasField("consistency"):
            record.consistency.note = plain_note(heads[at][1])
        yield record
