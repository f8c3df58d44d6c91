"""What a replica answers to the others of its partition."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field

from fednode.errors import Forbidden
from fednode.federation.call_limits import WaitingRoom
from fednode.replication.monitoring.standing import own_status
from fednode.replication.ordering.pool import MOST_A_BLOCK
from fednode.replication.packets import SignedPacket
from fednode.replication.replica import OpenReplica
from fednode.rpc.declarations import CallScope
from fednode.rpc.methods import Service
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import replica_pb2 as wire

_RESPONSE_BYTES = 4 * 2**20


@dataclass
class SiblingService(Service):
    callers_have = CallScope.PEER

    replica: OpenReplica
    _room: WaitingRoom = field(default_factory=WaitingRoom, init=False)

    def check_scope(self, caller: PartitionEntry, needs: CallScope) -> None:
        """Packets hold every field, and the other members call this port too."""
        super().check_scope(caller, needs)
        if caller.prefix != self.replica.coordinator.partition.prefix:
            raise Forbidden(f"{caller.name} is no replica of this partition")

    def offer(self, caller: PartitionEntry, request: wire.OfferRequest) -> wire.OfferResponse:
        packet = SignedPacket(request.packet)
        method = packet.opened(caller.prefix).method
        keys = (one.log_key.public for one in caller.replicas if one.name == caller.replica)
        if packet.key not in keys or method not in self.replica.blocks.own:
            raise Forbidden("a replica offers only packets of its own")
        self.replica.pool.add(packet, offered_by=caller.replica)
        return wire.OfferResponse()

    def fetch_packets(
        self, _caller: PartitionEntry, request: wire.FetchPacketsRequest
    ) -> wire.FetchPacketsResponse:
        response, size = wire.FetchPacketsResponse(), 0
        for packet in filter(None, map(self.replica.pool.get, request.ids[:MOST_A_BLOCK])):
            size += len(packet.raw)
            if response.packets and size > _RESPONSE_BYTES:
                break
            response.packets.append(packet.raw)
        return response

    def sign_head(
        self, caller: PartitionEntry, request: wire.SignHeadRequest
    ) -> wire.SignHeadResponse:
        """A size that the log has not reached is waited for, which takes a thread."""
        waits = request.size > self.replica.store.size
        with self._room.seat(caller.name) if waits else nullcontext():
            note = self.replica.coordinator.signer.sign_own(request.size)
        return wire.SignHeadResponse(note=note.to_bytes())

    def progress(
        self, _caller: PartitionEntry, request: wire.ProgressRequest
    ) -> wire.ProgressResponse:
        progress = self.replica.progress()
        if root := self.replica.root_at(request.size):
            progress.asked_size, progress.asked_root = request.size, root
        if request.with_status:
            progress.status.CopyFrom(own_status(self.replica))
        return progress

    def describe_snapshot(
        self, caller: PartitionEntry, request: wire.DescribeSnapshotRequest
    ) -> wire.DescribeSnapshotResponse:
        return self.replica.snapshots.describe(caller.replica, request.name)

    def fetch_snapshot(
        self, caller: PartitionEntry, request: wire.FetchSnapshotRequest
    ) -> wire.FetchSnapshotResponse:
        chunk = self.replica.snapshots.chunk_at(caller.replica, request.name, request.offset)
        return wire.FetchSnapshotResponse(data=chunk)
