"""What any one replica may ask of all. None of it commits a step, or needs the asker's honesty."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fednode.federation.coordinator import Coordinator
from fednode.partition.census import LAST_CENSUS, take_census
from fednode.replication.execution import manifests
from fednode.rpc.handlers import parse
from fednode.store.tables.foreign import ForeignNode
from fednode.store.transaction import Tables, Transaction
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import replica_pb2 as wire

CENSUS, DROP_SUMS, VOUCH, MANIFEST = "Census", "DropSums", "Vouch", "Manifest"

# Is given the replica that signed the packet, and the packet's request.
Handler = Callable[[PartitionEntry, bytes], None]


def handlers_for(coordinator: Coordinator) -> dict[str, Handler]:
    partition = coordinator.partition
    return {
        CENSUS: partial(_census, coordinator),
        DROP_SUMS: lambda _asker, _request: partition.destroy_spent_sums(),
        VOUCH: partial(_vouch, coordinator),
        MANIFEST: lambda _asker, file: manifests.join(partition, file, may_replace=False),
    }


def size_with_census(tables: Tables) -> int:
    """Of the log up to its last census."""
    last = tables.nodes.marked(LAST_CENSUS)
    return 0 if last is None else last.position + 1


def _census(coordinator: Coordinator, _asker: PartitionEntry, request: bytes) -> None:
    partition = coordinator.partition
    with partition.store.reading() as tables:
        covered = size_with_census(tables)
    if covered < max(parse(wire.CensusWanted, request).covers, 1):
        take_census(partition.store, partition.events)


def _vouch(coordinator: Coordinator, asker: PartitionEntry, request: bytes) -> None:
    """A foreign node is kept once f+1 replicas have had it from an owner that they trust."""
    partition, vouched = coordinator.partition, parse(wire.VouchedNode, request)
    head = partition.federation.check_head(vouched.head)
    if head.partition != partition.prefix:
        node = coordinator.exchange.evidence(vouched.node, head, head.vouched_note.to_bytes())
        partition.store.write(partial(_count, node, asker.replica, partition.entry.lying_replicas))


def _count(node: ForeignNode, replica: str, liars: int, transaction: Transaction) -> None:
    if transaction.foreign.entry(node.header.ref) is not None:
        return
    name = f"vouched {node.header.ref}"
    vouchers = {*(transaction.meta.get(name) or "").split(), replica}
    if len(vouchers) > liars:
        transaction.foreign.keep(node)
        transaction.meta.delete(name)
    else:
        transaction.meta.set(name, " ".join(sorted(vouchers)))
