"""A bundle, as far as it can be checked with no manifest.

Nothing here is evidence: no signature is read. It only keeps an edit from passing on damage.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import BinaryIO

from fednode.errors import InvalidInput, Malformed
from fednode.graph.commitments import check_opening
from fednode.graph.header import Header
from fednode.graph.limits.allowance import current
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.census_proofs import check_census
from fednode.proof.trusted_core.framing import read_records
from fednode.proof.trusted_core.governance import digest_of
from fednode.proof.trusted_core.spool import SpooledBodies
from fednode.proof.trusted_core.sums import opened_sums
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.merkle import leaf_hash
from fednode.tlog.multiproof import verify_multi
from fednode.tlog.note import Note
from fednode.v1 import bundle_pb2 as pb
from fednode.v1.node_pb2 import Body, Field

_TRAILING = ("consistency", "census", "prefix", "timestamp", "history")


@dataclass
class Part:
    """One section."""

    checkpoint: Checkpoint
    anchor: Header | None
    entries: dict[int, Header] = field(default_factory=dict)
    inclusion: list[bytes] | None = None
    proofs: list[pb.CensusProof] = field(default_factory=list)

    def leaves(self) -> dict[int, bytes]:
        last = {} if self.anchor is None else {self.checkpoint.size - 1: self.anchor}
        return {index: leaf_hash(one.ref.id) for index, one in (self.entries | last).items()}


@dataclass
class Outline:
    parts: list[Part] = field(default_factory=list)
    nodes: dict[Ref, Header] = field(default_factory=dict)
    histories: dict[bytes, pb.History] = field(default_factory=dict)
    sums: dict[Ref, dict[str, Field]] = field(default_factory=dict)
    # Given if the bodies are to be kept. They are found by their commitments.
    spool: SpooledBodies | None = None

    @classmethod
    def read(cls, stream: BinaryIO, spool: SpooledBodies | None = None) -> Outline:
        outline = cls(spool=spool)
        for record in read_records(stream, current()):
            outline._add(record)
        if not outline.parts or outline.parts[-1].inclusion is None:
            raise Malformed("the bundle has no section, or its last has no inclusion proof")
        return outline

    def body(self, header: Header) -> Body | None:
        return self.spool.united(header.core.body) if self.spool else None

    def _add(self, record: pb.Record) -> None:
        kind = record.WhichOneof("record")
        part = self.parts[-1] if self.parts else None
        if kind == "fork":
            raise InvalidInput(
                "a fork proof stands on its own", remedy="Hand that file over as it is."
            )
        if kind == "manifest" and part is None:
            return
        if kind == "head" and (part is None or part.inclusion is not None):
            anchor = Header.parse(record.head.census) if record.head.census else None
            self.parts.append(Part(Checkpoint.parse(Note.parse(record.head.note).text), anchor))
        elif part and part.inclusion is None and kind == "entry":
            self._add_entry(part, record.entry)
        elif part and part.inclusion is None and kind == "inclusion":
            part.inclusion = list(record.inclusion.hashes)
            verify_multi(part.leaves(), part.checkpoint.size, part.inclusion, part.checkpoint.root)
        elif part is None or part.inclusion is None or kind not in _TRAILING:
            raise Malformed(f"the bundle has a record of type {kind} out of place")
        elif kind == "history":
            self.histories[digest_of(record.history)] = record.history
        elif kind == "census":
            if part.anchor is None:
                raise Malformed("a census proof follows a head that has no census")
            check_census(record.census, part.anchor.core.census.root, part.anchor.ref.partition)
            part.proofs.append(record.census)

    def _add_entry(self, part: Part, entry: pb.Entry) -> None:
        if entry.index <= next(reversed(part.entries), -1):
            raise Malformed(f"entry {entry.index:,} is out of order")
        header = Header.parse(entry.header)
        if entry.HasField("body"):
            check_opening(entry.body, header.core.body)
            if self.spool is not None:
                self.spool.open(header.core.body, self.spool.add(entry.body.SerializeToString()))
        if entry.sums:
            opened_sums(entry.sums, header)
            self.sums.setdefault(header.ref, {}).update((one.name, one) for one in entry.sums)
        part.entries[entry.index] = self.nodes.setdefault(header.ref, header)
