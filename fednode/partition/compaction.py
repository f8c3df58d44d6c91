"""Moving old bodies to cold storage. Headers, and so every proof, stay where they are.

Invariant: a node is taken only with or after all its descendants in this partition. So packs are
filled from the newest node down, and each is durable before one transaction points at it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from fednode.admission.state import STATE
from fednode.graph import kinds
from fednode.graph.names import is_reserved
from fednode.graph.refs import Ref
from fednode.graph.times import format_time
from fednode.partition.events import Events
from fednode.partition.query import ancestry
from fednode.store.store import Store
from fednode.store.tables import backlog
from fednode.store.tables.extents import Extent
from fednode.store.tables.nodes import NodeEntry, chunks
from fednode.store.transaction import Tables, Transaction, skeleton
from fednode.v1 import node_pb2 as pb

# Commits wait while one transaction points at a whole pack.
PACK_BYTES = 4 * 2**20
_MOST_IN_PACK = 500

# The commit path reads these nodes' values, and must not wait for cold storage.
_IN_USE = (STATE, *backlog.ROLES)

_Pack = list[tuple[NodeEntry, pb.Body]]


@dataclass
class Moved:
    nodes: int = 0
    size: int = 0
    records: list[Ref] = field(default_factory=list)


def compact(store: Store, events: Events, before: int, actor: str) -> Moved:
    store.bodies.check_cold()
    moved = Moved()
    # An erasure between the reading of a body and its move would be undone.
    with store.rewriting_bodies:
        kept = _Kept(store, before)
        for pack in _packs(store, kept):
            _move(store, events, pack, kept, actor, moved)
        store.scrub()
    return moved


class _Kept:
    """One byte for each entry: whether it, or a descendant, has to stay."""

    def __init__(self, store: Store, before: int) -> None:
        self.before = before
        self.size = store.size
        self._flags = bytearray(self.size)
        self._seen = self.size
        with store.reading() as tables:
            for role in _IN_USE:
                for position in tables.nodes.marks(role).values():
                    if position < self.size:
                        self._flags[position] = True
            for position in tables.nodes.pinned(before, self.size):
                self._flags[position] = True
            # A child lies after its parents, so one pass from the newest parent down settles all.
            for parent, child in tables.nodes.edges_down(self.size):
                self._flags[parent] |= self._flags[child]

    def __contains__(self, position: int) -> bool:
        return bool(self._flags[position])

    def catch_up(self, tables: Tables, size: int) -> None:
        """Nodes that were committed meanwhile keep their ancestors too."""
        for chunk in chunks(range(self._seen, size)):
            for position in ancestry(tables, tables.nodes.entries(chunk)):
                if 0 <= position < self.size:
                    self._flags[position] = True
        self._seen = size


def _packs(store: Store, kept: _Kept) -> Iterator[_Pack]:
    pack: _Pack = []
    size = 0
    for chunk in chunks(range(kept.size - 1, -1, -1)):
        with store.reading() as tables:
            warm = tables.extents.not_cold([one for one in chunk if one not in kept])
        for position in sorted(warm, reverse=True):
            with store.reading() as tables:
                entry = tables.nodes.at(position)
                body = tables.nodes.body(entry)
            if is_reserved(entry.header.core.lineage) or all(one.commitment for one in body.fields):
                continue
            pack.append((entry, body))
            size += body.ByteSize()
            if size >= PACK_BYTES or len(pack) >= _MOST_IN_PACK:
                yield pack
                pack, size = [], 0
    yield pack


def _move(store: Store, events: Events, pack: _Pack, kept: _Kept, actor: str, moved: Moved) -> None:
    """Writes the pack anew, without them, if some of its nodes gain a child in the meantime."""
    while True:
        with store.reading() as tables:
            kept.catch_up(tables, store.size)
        pack = [(entry, body) for entry, body in pack if entry.position not in kept]
        if not pack:
            return
        skeletons = {entry.position: skeleton(body, events.algorithm) for entry, body in pack}
        with store.bodies.packed([body for _, body in pack]) as extents:
            record = store.write(partial(_point_at, skeletons, extents, kept, events, actor))
        if record is not None:
            moved.nodes += len(pack)
            moved.size += sum(extent.length for extent in extents)
            moved.records.append(record.header.ref)
            return


def _point_at(
    skeletons: dict[int, bytes],
    extents: list[Extent],
    kept: _Kept,
    events: Events,
    actor: str,
    transaction: Transaction,
) -> NodeEntry | None:
    kept.catch_up(transaction, transaction.frontier.size)
    if any(position in kept for position in skeletons):
        return None
    transaction.shrink_bodies(skeletons)
    for position, extent in zip(skeletons, extents, strict=True):
        transaction.extents.remove(position)
        transaction.extents.add(position, extent)
    values = {
        "before": format_time(kept.before),
        "nodes": len(skeletons),
        "bytes": sum(extent.length for extent in extents),
        "first": min(skeletons),
        "last": max(skeletons),
    }
    return events.append(transaction, pb.Core(kind=kinds.COMPACTION, actor=actor), values)
