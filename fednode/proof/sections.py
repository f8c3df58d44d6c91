"""Reads a bundle's records in order, and checks each against the head of its section.

The evidence counts only if `read` returns: an entry is added before its proof arrives.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fednode.errors import (
    BadManifest,
    BadProof,
    BadSignature,
    InvalidInput,
    Malformed,
    NewerFormat,
    Untrusted,
)
from fednode.graph import hashing, kinds
from fednode.graph.body import check_opening
from fednode.graph.hashing import algorithm_named, algorithm_of
from fednode.graph.header import Header
from fednode.graph.names import own_lineage
from fednode.graph.refs import Ref
from fednode.graph.values import check_encoded
from fednode.proof import census
from fednode.proof.evidence import Evidence, Section
from fednode.proof.findings import Fault, Findings
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.merkle import leaf_hash, verify_consistency
from fednode.tlog.multiproof import verify_multi
from fednode.tlog.note import Note
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.v1 import bundle_pb2 as pb
from fednode.v1.node_pb2 import Body

_FAILED = (BadProof, BadSignature, InvalidInput, Malformed)


class Reader:
    def __init__(self, federation: Federation, findings: Findings) -> None:
        self.federation = federation
        self.evidence = Evidence()
        self._findings = findings
        self._records: Iterator[pb.Record] = iter(())
        self._next = pb.Record()
        self._held: set[tuple[str, str]] = set()

    def read(self, records: Iterator[pb.Record]) -> None:
        self._records = records
        self._advance()
        self._extend_pin([record.manifest for record in self._take("manifest")])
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

    def _extend_pin(self, notes: list[bytes]) -> None:
        if not notes:
            return
        with _failing("malformed"):
            texts = {Note.parse(note).text for note in notes}
            first = Note.parse(self.federation.notes_after(0)[0]).text
            if first in texts:
                raise Fault("malformed", "a bundle never carries the manifest's first version")
            try:
                self.federation = self.federation.extended(notes)
            except (BadManifest, Untrusted) as error:
                self._findings.untrusted(
                    "manifest", f"the bundle's manifests do not follow from the pinned one: {error}"
                )

    def _read_section(self, record: pb.Head) -> None:
        checkpoint, head = self._check_head(record.note)
        if head is None:
            self._read_unvouched(record, checkpoint)
            return
        section = Section(self.evidence.log_of(head), [head], None)
        section.log.add_head(head)
        algorithm = algorithm_named(self.federation.algorithm_of(head.partition) or "")
        leaves: dict[int, bytes] = {}
        newer = None
        for index, raw, entry in self._entries(record, checkpoint):
            try:
                header = Header.parse(raw)
            except NewerFormat as error:
                # An altered header can look newer too. Only its proof tells them apart.
                newer = error
                _add_leaf(leaves, index, algorithm.digest(hashing.NODE + raw))
                continue
            except Malformed as error:
                raise Fault("malformed", f"entry {index:,} of {head.origin}: {error}") from None
            self._check_place(header, index, head, algorithm.size)
            _add_leaf(leaves, index, header.ref.id)
            section.log.place(header, index)
            if entry is None:
                section.census = _as_census(header)
            else:
                body = _opened(entry, header) if entry.HasField("body") else None
                section.nodes.append(self.evidence.show(header, index, body))
        self._check_inclusion(leaves, checkpoint)
        if newer is not None:
            raise newer
        for proof in self._take("consistency", "census"):
            if proof.HasField("census"):
                self._add_listing(section, proof.census)
            elif later := self._check_consistency(proof.consistency, checkpoint):
                section.log.add_head(later)
                section.heads.append(later)
        if section.witnessed:
            for node in section.nodes:
                node.witnessed = True
        self.evidence.sections.append(section)

    def _read_unvouched(self, record: pb.Head, checkpoint: Checkpoint) -> None:
        """Nothing here becomes evidence, but damage is worse news than an unknown signer."""
        leaves: dict[int, bytes] = {}
        for index, raw, entry in self._entries(record, checkpoint):
            with _failing("malformed"):
                header = Header.parse(raw)
            _add_leaf(leaves, index, header.ref.id)
            if entry is not None and entry.HasField("body"):
                _opened(entry, header)
        self._check_inclusion(leaves, checkpoint)
        for proof in self._take("consistency", "census"):
            if proof.HasField("consistency"):
                self._check_consistency(proof.consistency, checkpoint)

    def _entries(
        self, head: pb.Head, checkpoint: Checkpoint
    ) -> Iterator[tuple[int, bytes, pb.Entry | None]]:
        """Each index and header, and last the census, which has no record of its own."""
        previous = -1
        while self._next.HasField("entry"):
            entry = self._advance().entry
            index = entry.index
            if not previous < index < checkpoint.size:
                raise Fault("malformed", f"entry {index:,} is out of order, or beyond its head")
            previous = index
            yield index, entry.header, entry
        if head.census:
            yield checkpoint.size - 1, head.census, None

    def _check_head(self, note: bytes) -> tuple[Checkpoint, VerifiedHead | None]:
        with _failing("head"):
            try:
                head = self.federation.check_head(note)
            except Untrusted as error:
                self._findings.untrusted("untrusted-head", str(error))
                return Checkpoint.parse(Note.parse(note).text), None
        return head.checkpoint, head

    def _check_place(self, header: Header, index: int, head: VerifiedHead, id_size: int) -> None:
        ref, core = header.ref, header.core
        if ref.partition != head.partition:
            raise Fault("not-owned", f"{head.origin} holds another partition's node", ref)
        if len(ref.id) != id_size:
            used = algorithm_of(ref.id).name
            raise Fault("algorithm", f"the manifest does not let {ref.partition} use {used}", ref)
        self._check_owned(ref.partition, core.lineage, ref)
        if core.kind == kinds.CENSUS and (
            core.census.size != index or core.lineage != own_lineage(ref.partition, "census")
        ):
            raise Fault("census", "a census is not at the index or in the lineage of one", ref)

    def _check_owned(self, partition: str, lineage: str, ref: Ref | None) -> None:
        if (partition, lineage) not in self._held:
            if not self.federation.may_hold(partition, lineage):
                raise Fault("not-owned", f"{partition} does not own {lineage}", ref)
            self._held.add((partition, lineage))

    def _check_inclusion(self, leaves: dict[int, bytes], checkpoint: Checkpoint) -> None:
        if not self._next.HasField("inclusion"):
            raise Fault("inclusion", "a section has no inclusion proof")
        with _failing("inclusion", f"the entries are not in the log {checkpoint.origin!r:.240}: "):
            hashes = list(self._next.inclusion.hashes)
            verify_multi(leaves, checkpoint.size, hashes, checkpoint.root)
        self._advance()

    def _check_consistency(self, proof: pb.Consistency, old: Checkpoint) -> VerifiedHead | None:
        new, head = self._check_head(proof.note)
        if new.origin != old.origin:
            raise Fault("consistency", "a consistency proof leads to another log's head")
        with _failing("consistency"):
            verify_consistency(old.size, new.size, old.root, new.root, list(proof.hashes))
        return head

    def _add_listing(self, section: Section, proof: pb.CensusProof) -> None:
        if section.census is None:
            raise Fault("census", "a census proof follows a head that has no census")
        partition = section.log.partition
        with _failing("census"):
            runs = census.check(proof, section.census.core.census.root, partition)
        for lineage in runs:
            self._check_owned(partition, lineage, section.census.ref)
        section.listings[proof.lineage] = runs


def _as_census(header: Header) -> Header:
    if header.core.kind != kinds.CENSUS:
        raise Fault("census", "the last entry under an anchor is not a census", header.ref)
    return header


def _add_leaf(leaves: dict[int, bytes], index: int, id: bytes) -> None:
    leaf = leaf_hash(id)
    if leaves.setdefault(index, leaf) != leaf:
        raise Fault("census", "the census is not the last entry under its anchor")


def _opened(entry: pb.Entry, header: Header) -> Body:
    body = entry.body
    try:
        check_opening(body, header.core.body)
        check_encoded([field for field in body.fields if not field.commitment])
    except _FAILED as error:
        raise Fault("field", str(error), header.ref) from None
    return body


@contextmanager
def _failing(code: str, lead: str = "") -> Iterator[None]:
    try:
        yield
    except _FAILED as error:
        raise Fault(code, f"{lead}{error}") from None


_NO_RECORD = pb.Record()
