"""Reads a bundle's records in order, and checks each against the head of its section.

Invariant: a node becomes evidence only once it is proven to be under a vouched head.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import BinaryIO

from fednode.errors import (
    BadManifest,
    Malformed,
    NewerFormat,
    Untrusted,
)
from fednode.graph import hashing, kinds
from fednode.graph.hashing import Algorithm, algorithm_named, algorithm_of
from fednode.graph.header import Header
from fednode.graph.limits.meter import METER, check_time
from fednode.graph.names import own_lineage
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.census_proofs import check_census
from fednode.proof.trusted_core.continuity import has_gap
from fednode.proof.trusted_core.evidence import ProvenFacts, Section
from fednode.proof.trusted_core.findings import Fault, Findings
from fednode.proof.trusted_core.framing import read_records
from fednode.proof.trusted_core.governance import digest_of
from fednode.proof.trusted_core.pages import (
    FAILED,
    CheckedPage,
    FieldCheck,
    Page,
    Spread,
    check_page,
    entry_name,
    in_turn,
)
from fednode.proof.trusted_core.spool import Span, SpooledHeader, SpooledHeaders
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.merkle import leaf_hash, verify_consistency
from fednode.tlog.multiproof import verify_multi
from fednode.tlog.note import Note
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import MAX_CHAIN_BYTES, MAX_VERSIONS
from fednode.v1 import bundle_pb2 as pb

_NO_RECORD = pb.Record()
_PAGE_BYTES = 2**16
# A page with a larger entry is not worth sending to another process.
_MOST_SENT_BYTES = 2**19
# A merged bundle may repeat versions, so there is room for the longest chain twice.
_MOST_MANIFESTS = 2 * MAX_VERSIONS
_MOST_MANIFEST_BYTES = 2 * MAX_CHAIN_BYTES


@dataclass
class _Entries:
    """Each entry's index, its header and where its opened body is kept. By index, its sums."""

    indexes: list[int] = field(default_factory=list)
    headers: list[SpooledHeader] = field(default_factory=list)
    bodies: list[Span | None] = field(default_factory=list)
    sums: dict[int, dict[str, Decimal]] = field(default_factory=dict)


# Says whom a fork proof convicts, by raising. Such a file shows no node, so is never `verified`.
ForkCheck = Callable[[pb.Fork, Federation], None]


class Reader:
    """Reads all of `stream` when it is made. `verdict.judge` takes it from there."""

    def __init__(
        self,
        stream: BinaryIO,
        pinned: Federation,
        check_fields: FieldCheck = lambda _: None,
        check_fork: ForkCheck = lambda _proof, _federation: None,
        spread: Spread = in_turn,
    ) -> None:
        self.pinned = pinned
        # The pin, with the later versions that the bundle proves.
        self.federation = pinned
        self.evidence = ProvenFacts()
        self.findings = Findings()
        # What ended the reading early.
        self.fault: Fault | None = None
        self._check_page = partial(check_page, check_fields)
        self._check_fork, self._spread = check_fork, spread
        self._records = read_records(stream, METER.get())
        self._next = _NO_RECORD
        self._held: set[tuple[str, str]] = set()
        try:
            self._read()
        except Fault as fault:
            self.fault = fault
            self.findings.invalid(fault.code, fault.ref, str(fault))

    def unread(self) -> Iterator[pb.Record]:
        return chain([self._next], self._records)

    def _read(self) -> None:
        self._advance()
        self._extend_pin(self._read_manifests())
        if self._next.HasField("fork"):
            self._read_fork(self._advance().fork)
        while self._next.HasField("head"):
            self._read_section(self._advance().head)
        if kind := self._next.WhichOneof("record"):
            raise Fault("malformed", f"the bundle has a record of type {kind} out of place")

    def _advance(self) -> pb.Record:
        current = self._next
        try:
            self._next = next(self._records, _NO_RECORD)
        except Malformed as error:
            raise Fault("malformed", str(error)) from None
        return current

    def _take(self, *names: str) -> Iterator[pb.Record]:
        while self._next.WhichOneof("record") in names:
            yield self._advance()

    def _read_manifests(self) -> list[bytes]:
        notes, size = [], 0
        for record in self._take("manifest"):
            notes.append(record.manifest)
            size += len(notes[-1])
            if len(notes) > _MOST_MANIFESTS or size > _MOST_MANIFEST_BYTES:
                most = f"{_MOST_MANIFESTS:,} manifests, of {_MOST_MANIFEST_BYTES >> 20} MiB in all"
                raise Fault("malformed", f"a bundle has at most {most}")
        return notes

    def _extend_pin(self, notes: list[bytes]) -> None:
        if not notes:
            return
        with _failing("malformed"):
            if self.federation.text_of(1) in {Note.parse(note).text for note in notes}:
                raise Fault("malformed", "a bundle never carries the manifest's first version")
            try:
                self.federation = self.federation.extended(_timed(notes))
            except (BadManifest, Untrusted) as error:
                self.findings.untrusted(
                    "manifest", f"the bundle's manifests do not follow from the pinned one: {error}"
                )

    def _read_section(self, record: pb.Head) -> None:
        with _failing("head"):
            checkpoint = Checkpoint.parse(Note.parse(record.note).text)
        entries, anchor = self._read_entries(record, checkpoint)
        extensions, listings = [], {}
        prefixes: dict[int, bytes] = {}
        tokens = []
        for proof in self._take("consistency", "census", "prefix", "timestamp", "history"):
            if proof.HasField("history"):
                with _failing("history"):
                    self.evidence.histories[digest_of(proof.history)] = proof.history
            elif proof.HasField("timestamp"):
                tokens.append((_stamped(proof.timestamp, checkpoint), proof.timestamp.token))
            elif proof.HasField("prefix"):
                prefix = proof.prefix
                with _failing("consistency"):
                    hashes = list(prefix.hashes)
                    verify_consistency(
                        prefix.size, checkpoint.size, prefix.root, checkpoint.root, hashes
                    )
                prefixes[prefix.size] = prefix.root
            elif proof.HasField("consistency"):
                if later := self._check_consistency(proof.consistency, checkpoint):
                    extensions.append((later, list(proof.consistency.hashes)))
            elif anchor is None:
                raise Fault("census", "a census proof follows a head that has no census")
            else:
                with _failing("census"):
                    root, partition = anchor.core.census.root, anchor.ref.partition
                    listings[proof.census.lineage] = check_census(proof.census, root, partition)
        # Asked last: damage is worse news than an unknown signer, and a later head may vouch.
        if head := self._vouched(record.note, extensions):
            heads = [head, *(later for later, _ in extensions)]
            section = Section(self.evidence.log_of(head), heads, anchor, listings, prefixes)
            section.gap, section.tokens = has_gap(section, self.federation), tokens
            self._add(section, entries)

    def _read_fork(self, proof: pb.Fork) -> None:
        if self._next.WhichOneof("record"):
            raise Fault("malformed", "a fork proof is followed by another record")
        lead = "this fork proof convicts nobody: "
        try:
            with _failing("bad-fork-proof", lead):
                self._check_fork(proof, self.federation)
        except Untrusted as error:
            self.findings.untrusted("untrusted-head", f"{lead}{error}")

    def _read_entries(
        self, head: pb.Head, checkpoint: Checkpoint
    ) -> tuple[_Entries, SpooledHeader | None]:
        """The section's entries and its census, all proven to be in the checkpoint's tree."""
        entries, bodies = _Entries(), self.evidence.bodies
        spooled = self.evidence.spooled_headers
        leaves = _Leaves(checkpoint, self.federation, spooled, is_anchor=bool(head.census))
        pages = self._pages(checkpoint.size)
        for page, checked in self._spread(self._check_page, pages, self._parcel):
            for (index, _, body, _), header in zip(page, leaves.add(page, checked), strict=True):
                if header is not None:
                    entries.headers.append(header)
                    entries.indexes.append(index)
                    entries.bodies.append(None if body is None else bodies.add(body))
            entries.sums |= checked.sums
        anchor = None
        if head.census:
            last: Page = [(checkpoint.size - 1, head.census, None, ())]
            (anchor,) = leaves.add(last, self._check_page(last, is_census=True))
        if not self._next.HasField("inclusion"):
            raise Fault("inclusion", "a section has no inclusion proof")
        proof = list(self._advance().inclusion.hashes)
        leaves.check(proof)
        if anchor is not None and anchor.core.kind != kinds.CENSUS:
            raise Fault("census", "the last entry under an anchor is not a census", anchor.ref)
        return entries, anchor

    def _pages(self, size: int) -> Iterator[Page]:
        """A few entries at a time, since one check runs faster over many than many over one."""
        previous = -1
        while self._next.HasField("entry"):
            page: Page = []
            room = _PAGE_BYTES
            while room > 0 and self._next.HasField("entry"):
                entry = self._advance().entry
                index = entry.index
                if not previous < index < size:
                    message = f"entry {index:,} is out of order, or beyond its head"
                    raise Fault("malformed", message)
                previous = index
                body = entry.body.SerializeToString() if entry.HasField("body") else None
                page.append((index, entry.header, body, entry.sums[:]))
                room -= entry.ByteSize()
            yield page

    def _parcel(self, page: Page) -> Callable[[], CheckedPage] | None:
        _, header, body, sums = page[-1]
        size = len(header) + len(body or b"") + sum(one.ByteSize() for one in sums)
        return partial(self._check_page, page) if size <= _MOST_SENT_BYTES else None

    def _vouched(
        self, note: bytes, extensions: Sequence[tuple[VerifiedHead, list[bytes]]] = ()
    ) -> VerifiedHead | None:
        with _failing("head"):
            for later, proof in extensions:
                check_time()
                with suppress(Untrusted):
                    return self.federation.check_head(note, later=later, proof=proof)
            try:
                return self.federation.check_head(note)
            except Untrusted as error:
                self.findings.untrusted("untrusted-head", str(error))
                return None

    def _add(self, section: Section, entries: _Entries) -> None:
        log, head = section.log, section.heads[0]
        id_size = algorithm_named(self.federation.algorithm_of(log.partition) or "").size
        for known in section.heads:
            log.add_head(known)
        for size, root in section.prefixes.items():
            log.add_root(size, root)
        for index, header, body in zip(
            entries.indexes, entries.headers, entries.bodies, strict=True
        ):
            check_time()
            self._check_place(header, index, head, id_size)
            log.place(header, index)
            self.evidence.show(header, index, body, section)
            if sums := entries.sums.get(index):
                node = self.evidence.nodes[header.ref]
                node.sums = {**node.sums, **sums}
            section.shown.append(header.ref)
        if section.census is not None:
            self._check_place(section.census, head.size - 1, head, id_size)
            log.place(section.census, head.size - 1)
            for lineage in chain.from_iterable(section.listings.values()):
                self._check_owned(log.partition, lineage, section.census.ref)
        self.evidence.sections.append(section)

    def _check_place(
        self, header: SpooledHeader, index: int, head: VerifiedHead, id_size: int
    ) -> None:
        ref = header.ref
        if ref.partition != head.partition:
            raise Fault("not-owned", f"{head.origin} contains another partition's node", ref)
        if len(ref.id) != id_size:
            used = algorithm_of(ref.id).name
            raise Fault("algorithm", f"the manifest does not let {ref.partition} use {used}", ref)
        self._check_owned(ref.partition, header.lineage, ref)
        if header.kind == kinds.CENSUS and (
            header.core.census.size != index
            or header.lineage != own_lineage(ref.partition, "census")
        ):
            raise Fault("census", "a census is not at the index or in the lineage of one", ref)

    def _check_owned(self, partition: str, lineage: str, ref: Ref | None) -> None:
        if (partition, lineage) not in self._held:
            if not self.federation.may_hold(partition, lineage):
                raise Fault("not-owned", f"{partition} does not own {lineage}", ref)
            self._held.add((partition, lineage))

    def _check_consistency(self, proof: pb.Consistency, old: Checkpoint) -> VerifiedHead | None:
        with _failing("head"):
            new = Checkpoint.parse(Note.parse(proof.note).text)
        if new.origin != old.origin:
            raise Fault("consistency", "a consistency proof leads to another log's head")
        with _failing("consistency"):
            verify_consistency(old.size, new.size, old.root, new.root, list(proof.hashes))
        return self._vouched(proof.note)


class _Leaves:
    """The leaf hashes of one section, computed from its headers' bytes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        federation: Federation,
        spool: SpooledHeaders,
        *,
        is_anchor: bool,
    ) -> None:
        self._spool = spool
        self._checkpoint, self._is_anchor = checkpoint, is_anchor
        self._partition = checkpoint.origin.partition("/_log/")[0]
        self._algorithm = algorithm_named(federation.algorithm_of(self._partition) or "sha256")
        self._headers: dict[int, Header | bytes] = {}
        # These wait for the inclusion proof.
        self._newer: NewerFormat | None = None
        self._false_body: Fault | None = None

    def add(self, page: Page, checked: CheckedPage) -> list[SpooledHeader | None]:
        """A header is None if it is of a newer format."""
        if checked.newer is not None:
            self._newer = NewerFormat(checked.newer)
        if checked.false_body and not self._false_body:
            self._false_body = Fault("field", *checked.false_body)
        headers = []
        for (index, raw, _, _), gist in zip(page, checked.gists, strict=True):
            header = None if gist is None else self._spool.add(raw, gist)
            known = self._headers.get(index)
            if known is not None and self._id_of(known) != self._id_of(header or raw):
                message = f"the anchor's census differs from entry {index:,}, the last under it"
                raise Fault("census", message)
            self._headers[index] = header or raw
            headers.append(header)
        return headers

    def _id_of(self, header: Header | bytes) -> bytes:
        if isinstance(header, Header):
            return header.ref.id
        return self._algorithm.digest(hashing.NODE + header)

    def check(self, proof: list[bytes]) -> None:
        tree = self._checkpoint
        hashes = {index: leaf_hash(self._id_of(one)) for index, one in self._headers.items()}
        try:
            verify_multi(hashes, tree.size, proof, tree.root)
        except FAILED as error:
            section = FailedSection(
                tree,
                self._partition,
                self._algorithm,
                hashes,
                self._headers,
                proof,
                self._is_anchor,
            )
            raise NotInLog(section, error) from None
        if waiting := self._false_body or self._newer:
            raise waiting
        # Now, since a cycle in the proof's recursion would hold them until a collection.
        hashes.clear()


@dataclass(frozen=True)
class FailedSection:
    checkpoint: Checkpoint
    partition: str
    algorithm: Algorithm
    leaves: Mapping[int, bytes]
    # By index. One that seems to be of a newer format is only bytes.
    headers: Mapping[int, Header | bytes]
    proof: Sequence[bytes]
    is_anchor: bool

    def name(self, index: int) -> str:
        return entry_name(index, self.is_anchor and index == self.checkpoint.size - 1)


class NotInLog(Fault):
    """An inclusion proof failed. `section` is for whoever looks for what was altered."""

    def __init__(self, section: FailedSection, error: Exception) -> None:
        origin = section.checkpoint.origin
        super().__init__("inclusion", f"the entries are not in the log {origin!a:.240}: {error}")
        self.section = section


def _timed(notes: Iterable[bytes]) -> Iterator[bytes]:
    for note in notes:
        check_time()
        yield note


def _stamped(stamp: pb.Timestamp, head: Checkpoint) -> Checkpoint:
    """A later checkpoint needs no signature: its root alone shows that the head's tree existed."""
    if not (stamp.size or stamp.root or stamp.hashes):
        return head
    if stamp.size <= head.size:
        raise Fault("consistency", "a timestamp names a head that is not later than its section's")
    with _failing("consistency"):
        verify_consistency(head.size, stamp.size, head.root, stamp.root, list(stamp.hashes))
        return Checkpoint(head.origin, stamp.size, stamp.root)


@contextmanager
def _failing(code: str, lead: str = "") -> Iterator[None]:
    try:
        yield
    except FAILED as error:
        raise Fault(code, f"{lead}{error}") from None
