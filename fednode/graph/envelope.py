"""The envelope: a summary of all of a node's ancestry, which does not grow with it.

It is a pure function of the core and the parents' headers. The commit path and the
verifier both call this one.
"""

from __future__ import annotations

from collections.abc import Sequence

from fednode.errors import LimitExceeded
from fednode.graph import hashing, kinds
from fednode.graph.hashing import Algorithm, algorithm_of, sized, u32
from fednode.graph.header import Header
from fednode.graph.names import qualify
from fednode.graph.validate import MAX_COUNT, MAX_SET_ITEMS
from fednode.v1 import node_pb2 as pb

_CARRYING = kinds.STEPS - {kinds.APPROVAL} | {kinds.OUTCOME}


def seal(core: pb.Core, parents: Sequence[Header]) -> Header:
    core_bytes = core.SerializeToString()
    return Header.seal(core, core_bytes, envelope_of(core, core_bytes, parents))


def envelope_of(core: pb.Core, core_bytes: bytes, parents: Sequence[Header]) -> pb.Envelope:
    partition, zone = core.partition, core.zone
    depth = 0
    zones = {qualify(partition, zone)} if zone else set()
    partitions = {partition}
    histories = set()
    for parent in parents:
        inherited = parent.envelope
        depth = max(depth, inherited.depth + 1)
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
    return pb.Envelope(
        depth=min(depth, MAX_COUNT),
        zones=sorted(zones),
        partitions=sorted(partitions),
        labels=sorted(labels) or None,
        history=history_digest(sorted(histories), event, algorithm),
    )


def labels_reaching(core: pb.Core, parents: Sequence[Header]) -> set[str]:
    """Every label on a node before it clears any."""
    partition = core.partition
    labels = {qualify(partition, label) for label in core.labels[:]}
    for parent in parents:
        labels.update(parent.envelope.labels[:])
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
