"""The envelope: a summary of all of a node's ancestry, which does not grow with it.

It is a pure function of the core and the parents' headers. The commit path and the
verifier both call this one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fednode.errors import LimitExceeded
from fednode.graph import hashing, kinds
from fednode.graph.hashing import Algorithm, algorithm_of, sized, u32
from fednode.graph.header import Ancestry, Header, join_header, node_id, under_of
from fednode.graph.names import qualify
from fednode.graph.refs import Ref
from fednode.graph.validate import MAX_COUNT, MAX_SET_ITEMS
from fednode.graph.wire import as_varint
from fednode.v1 import node_pb2 as pb

_CARRYING = kinds.STEPS - {kinds.APPROVAL} | {kinds.OUTCOME}
# The envelope's first field.
_DEPTH_TAG = b"\x08"


class SealedHeader(Header):
    """Keeps what a child needs as plain values. Its envelope is parsed only if it is asked for."""

    __slots__ = ("_envelope", "ancestry", "ancestry_bytes", "depth", "under")
    ancestry: Ancestry
    ancestry_bytes: bytes
    depth: int
    under: Ref | None

    def __init__(self, core: pb.Core, parents: Sequence[Header]) -> None:
        core_bytes = core.SerializeToString()
        self.depth = _depth_under(parents)
        if (like := _with_same_ancestry(core, parents)) is not None:
            self.ancestry, self.ancestry_bytes = like.ancestry, like.ancestry_bytes
        else:
            self.ancestry = _ancestry_of(core, core_bytes, parents)
            self.ancestry_bytes = _message(0, self.ancestry).SerializeToString()
        depth_bytes = _DEPTH_TAG + as_varint(self.depth) if self.depth else b""
        self.raw = join_header(core_bytes, depth_bytes + self.ancestry_bytes)
        self.core, self.under = core, under_of(core)
        self.ref = Ref(core.partition, node_id(self.raw, core.body))
        self._envelope: pb.Envelope | None = None

    @property
    def envelope(self) -> pb.Envelope:  # type: ignore[override]
        if self._envelope is None:
            self._envelope = _message(self.depth, self.ancestry)
        return self._envelope

    def __reduce__(self) -> tuple[Callable[[bytes], Header], tuple[bytes]]:
        return Header.load, (self.raw,)


def seal(core: pb.Core, parents: Sequence[Header]) -> Header:
    return SealedHeader(core, parents)


def envelope_of(core: pb.Core, core_bytes: bytes, parents: Sequence[Header]) -> pb.Envelope:
    return _message(_depth_under(parents), _ancestry_of(core, core_bytes, parents))


def _message(depth: int, ancestry: Ancestry) -> pb.Envelope:
    zones, partitions, labels, history = ancestry
    return pb.Envelope(
        depth=depth, zones=zones, partitions=partitions, labels=labels or None, history=history
    )


def _depth_under(parents: Sequence[Header]) -> int:
    depth = 0
    for parent in parents:
        if depth <= parent.depth:
            depth = parent.depth + 1
    return min(depth, MAX_COUNT)


def _with_same_ancestry(core: pb.Core, parents: Sequence[Header]) -> SealedHeader | None:
    """The first parent, if neither the node nor another parent adds to it, as is usual in a run."""
    first, partition = parents[0] if parents else None, core.partition
    if not isinstance(first, SealedHeader) or core.labels or is_governance_event(core):
        return None
    for parent in parents:
        if parent.ancestry is not first.ancestry or parent.ref.partition != partition:
            return None
    return first if core.zone == first.core.zone else None


def _ancestry_of(core: pb.Core, core_bytes: bytes, parents: Sequence[Header]) -> Ancestry:
    partition, zone = core.partition, core.zone
    zones = {qualify(partition, zone)} if zone else set()
    partitions = {partition}
    histories = set()
    for parent in parents:
        inherited = parent.ancestry
        # A slice is read in one call, where iterating ends in an exception.
        zones.update(inherited.zones[:])
        partitions.update(inherited.partitions[:])
        partitions.add(parent.ref.partition)
        histories.add(inherited.history)
    histories.discard(b"")
    labels = labels_reaching(core, parents)
    if core.clears:
        labels -= {qualify(partition, label) for label in core.clears}
    if max(len(zones), len(partitions), len(labels)) > MAX_SET_ITEMS:
        raise LimitExceeded(
            f"a node's ancestry has at most {MAX_SET_ITEMS:,} each of zones, partitions and labels"
        )
    algorithm = algorithm_of(core.body)
    event = algorithm.digest(hashing.CORE + core_bytes) if is_governance_event(core) else None
    history = history_digest(sorted(histories), event, algorithm)
    return Ancestry(sorted(zones), sorted(partitions), sorted(labels), history)


def labels_reaching(core: pb.Core, parents: Sequence[Header]) -> set[str]:
    """Every label on a node before it clears any."""
    partition = core.partition
    labels = {qualify(partition, label) for label in core.labels[:]} if core.labels else set()
    for parent in parents:
        labels.update(parent.ancestry.labels[:])
        if parent.ref.partition != partition:
            labels.add(qualify(partition, f"from:{parent.ref.partition}"))
    return labels


def gives_run_labels(core: pb.Core) -> bool:
    """A divergence has labels of its own when it stands in for a step's missing outcome."""
    return not core.observed and (
        core.kind in _CARRYING or (core.kind == kinds.DIVERGENCE and bool(core.labels))
    )


def is_governance_event(core: pb.Core) -> bool:
    return core.kind in kinds.GOVERNANCE_EVENTS or bool(core.clears)


def history_digest(inherited: Sequence[bytes], event: bytes | None, algorithm: Algorithm) -> bytes:
    if event is None and len(inherited) <= 1:
        return inherited[0] if inherited else b""
    parts = [hashing.HISTORY, u32(len(inherited)), *map(sized, inherited)]
    parts.append(b"\0" if event is None else b"\1" + event)
    return algorithm.digest(b"".join(parts))
