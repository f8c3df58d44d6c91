"""A replica's own packets, signed with its log key and offered to the others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fednode.errors import ReplicasAway
from fednode.replication.ordering.pool import PacketPool
from fednode.replication.packets import SignedPacket
from fednode.replication.siblings import Siblings
from fednode.tlog.signing import SigningKey
from fednode.v1 import replica_pb2 as wire

_PATIENCE_SECONDS = 5.0


@dataclass
class OwnRequests:
    partition: str
    key: SigningKey
    pool: PacketPool
    siblings: Siblings
    # Says whether the condition held, after some block within so many seconds.
    wait_until: Callable[[Callable[[], bool], float], bool]

    def send(self, method: str, request: bytes = b"") -> SignedPacket:
        content = wire.Packet(method=method, request=request)
        packet = SignedPacket.sign(content, self.partition, self.key)
        self.siblings.offer(packet)
        self.pool.add(packet)
        return packet

    def wait_for(self, what: str, holds: Callable[[], bool]) -> None:
        if not self.wait_until(holds, _PATIENCE_SECONDS):
            raise ReplicasAway(f"the replicas of {self.partition} have not agreed on {what} yet")
