"""What any one replica may ask of all. None of it commits a step, or needs the asker's honesty."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fednode.federation.coordinator import Coordinator
from fednode.partition.census import LAST_CENSUS, take_census
from fednode.replication.execution import accesses, manifests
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
        accesses.ACCESS: partial(accesses.keep, partition),
        CENSUS: partial(_census, coordinator),
        DROP_SUMS: lambda _asker, _request: partition.destroy_spent_sums(),
        VOUCH: partial(_vouch, coordinator),
        MANIFEST: lambda _asker, file: manifests.join(partition, file, may_replace=False),
    }


def size_with_census(tables: Tables) -> int:
    """Of the log up to its last census."""
    last = tables.nodes.marked(LAST_CENSUS)
    return 0 if last is None else last.position + 1


def _census(coordinator: Coordinator, asker: PartitionEntry, request: bytes) -> None:
    """Once f+1 want one, or a liar could keep each anchor ahead of its cosignatures."""
    partition, covers = coordinator.partition, max(parse(wire.CensusWanted, request).covers, 1)

    def is_agreed(transaction: Transaction) -> bool:
        is_due = size_with_census(transaction) < covers
        return is_due and _is_seconded(transaction, "census wanted", asker.replica, partition.entry)

    if partition.store.write(is_agreed):
        take_census(partition.store, partition.events)


def _vouch(coordinator: Coordinator, asker: PartitionEntry, request: bytes) -> None:
    """A foreign node is kept once f+1 replicas have had it from an owner that they trust."""
    partition, vouched = coordinator.partition, parse(wire.VouchedNode, request)
    head = partition.federation.check_head(vouched.head)
    if head.partition != partition.prefix:
        node = coordinator.exchange.evidence(vouched.node, head, head.vouched_note.to_bytes())
        partition.store.write(partial(_count, node, asker.replica, partition.entry))
        if partition.store.write(partial(_brings_back_erased, node, asker.replica)):
            partition.store.scrub()


def _count(node: ForeignNode, replica: str, own: PartitionEntry, transaction: Transaction) -> None:
    is_new = transaction.foreign.entry(node.header.ref) is None
    if is_new and _is_seconded(transaction, f"vouched {node.header.ref}", replica, own):
        transaction.foreign.keep(node)


def _brings_back_erased(node: ForeignNode, replica: str, transaction: Transaction) -> bool:
    """A slow replica may vouch after the erasure. Only once, or a liar could keep spools empty."""
    entry, name = transaction.foreign.entry(node.header.ref), f"late {replica} {node.header.ref}"
    if entry is None or transaction.foreign.evidence(entry.position).body == node.body:
        return False
    is_first = not transaction.meta.get(name)
    transaction.meta.set(name, "yes")
    return is_first


def _is_seconded(transaction: Transaction, name: str, replica: str, own: PartitionEntry) -> bool:
    """Counts one voice. With f+1 from those that still serve, the count starts again."""
    serving = {one.name for one in own.replicas}
    voices = {*(transaction.meta.get(name) or "").split(), replica} & serving
    if len(voices) > own.lying_replicas:
        transaction.meta.delete(name)
        return True
    transaction.meta.set(name, " ".join(sorted(voices)))
    return False
