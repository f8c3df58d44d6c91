"""What a bundle's sections prove, united: nodes, their places in logs, and census listings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property

from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.census_proofs import RunSummary
from fednode.proof.trusted_core.findings import Fault
from fednode.proof.trusted_core.spool import Span, SpooledBodies, SpooledHeader, SpooledHeaders
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.trust.heads import VerifiedHead
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import node_pb2 as pb

_NO_SUMS: Mapping[str, Decimal] = {}


@dataclass(slots=True, eq=False)
class Shown:
    """A node that the bundle holds as an entry."""

    header: SpooledHeader
    index: int
    bodies: SpooledBodies
    # Where its owner showed it, if the node is in several generations.
    log: Log
    witnessed: bool = False
    anchored: bool = False
    outcome: Header | None = None
    # Its body came under an anchor, so from its owner and not as another partition's copy.
    first_hand: bool = False
    # It has its place in the report.
    is_listed: bool = False
    erased: frozenset[str] = frozenset()
    # By the name of its total, each sum that is opened.
    sums: Mapping[str, Decimal] = field(default_factory=lambda: _NO_SUMS)

    @property
    def parents(self) -> Sequence[Ref]:
        return self.header.parent_refs

    def body(self) -> pb.Body | None:
        return self.bodies.united(self.header.commitment)

    def fields(self) -> Sequence[pb.Field]:
        body = self.body()
        return () if body is None else body.fields


@dataclass(eq=False)
class Log:
    """The known part of one generation of one partition's log."""

    origin: str
    partition: str
    generation: int
    heads: dict[int, VerifiedHead] = field(default_factory=dict)
    # By size: the heads' roots, and those that they are proven to extend.
    roots: dict[int, bytes] = field(default_factory=dict)
    # Each anchor's census is here too, although it need not be shown as a node.
    entries: dict[int, SpooledHeader] = field(default_factory=dict)
    index_of: dict[bytes, int] = field(default_factory=dict)

    def add_root(self, size: int, root: bytes) -> None:
        if self.roots.setdefault(size, root) != root:
            raise Fault("fork", f"{self.origin} signed two different trees of size {size:,}")

    def add_head(self, head: VerifiedHead) -> None:
        self.add_root(head.size, head.root)
        known = self.heads.setdefault(head.size, head)
        if len(head.cosigned) > len(known.cosigned):
            self.heads[head.size] = head

    def place(self, header: SpooledHeader, index: int) -> None:
        ref = header.ref
        if self.entries.setdefault(index, header).ref != ref:
            raise Fault("fork", f"{self.origin} has two nodes at index {index:,}", ref)
        if self.index_of.setdefault(ref.id, index) != index:
            raise Fault("repeated-seq", f"{self.origin} has one node at two indexes", ref)


@dataclass(eq=False)
class Section:
    log: Log
    # The section's own head, then the later heads that are proven to extend it.
    heads: list[VerifiedHead]
    census: SpooledHeader | None = None
    # For each lineage asked about, every run at or under it.
    listings: dict[str, dict[str, RunSummary]] = field(default_factory=dict)
    # The roots that its tree is proven to have had at earlier sizes.
    prefixes: dict[int, bytes] = field(default_factory=dict)
    # The last earlier generation that held entries which this one is not shown to hold, or 0.
    gap: int = 0
    # Unchecked RFC 3161 responses, each with a checkpoint that is or extends the section's head.
    tokens: list[tuple[Checkpoint, bytes]] = field(default_factory=list)
    shown: list[Ref] = field(default_factory=list)

    def root_at(self, size: int) -> bytes | None:
        own = self.heads[0]
        if size == own.size:
            return own.root
        return self.prefixes.get(size) if size else EMPTY_ROOT

    @cached_property
    def witnessed(self) -> bool:
        return any(head.has_quorum for head in self.heads)


class ProvenFacts:
    def __init__(self) -> None:
        self.nodes: dict[Ref, Shown] = {}
        self.logs: dict[str, Log] = {}
        self.sections: list[Section] = []
        # By the digest that each opens.
        self.histories: dict[bytes, bundle.History] = {}
        self.logs_of: dict[str, list[Log]] = {}
        self.spooled_headers = SpooledHeaders()
        self.bodies = SpooledBodies()

    def log_of(self, head: VerifiedHead) -> Log:
        if head.origin not in self.logs:
            self.logs[head.origin] = Log(head.origin, head.partition, head.generation)
            self.logs_of.setdefault(head.partition, []).append(self.logs[head.origin])
        return self.logs[head.origin]

    def is_superseded(self, log: Log) -> bool:
        """The bundle also holds a later generation of it."""
        return any(other.generation > log.generation for other in self.logs_of[log.partition])

    def show(
        self, header: SpooledHeader, index: int, opening: Span | None, section: Section
    ) -> None:
        node = self.nodes.get(header.ref)
        if node is None:
            node = Shown(header, index, self.bodies, section.log)
            self.nodes[header.ref] = node
        place = section.census is not None, section.log.generation
        if place > (node.anchored, node.log.generation):
            node.anchored, node.log = place[0], section.log
        if opening is not None:
            self.bodies.open(header.commitment, opening)
            node.first_hand |= section.census is not None
        node.witnessed |= section.witnessed

    def header(self, ref: Ref) -> Header | None:
        node = self.nodes.get(ref)
        return None if node is None else node.header

    def body(self, ref: Ref) -> pb.Body | None:
        node = self.nodes.get(ref)
        return None if node is None else node.body()

    def precedes(self, earlier: Ref, later: Ref) -> bool:
        """False only if one log holds both, in the other order."""
        for log in self.logs_of[later.partition]:
            if not is_in_order(log.index_of, earlier, later):
                return False
        return True


def is_in_order(index_of: Mapping[bytes, int], earlier: Ref, later: Ref) -> bool:
    first, second = index_of.get(earlier.id), index_of.get(later.id)
    return first is None or second is None or first < second
