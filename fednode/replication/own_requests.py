"""A replica's own packets, signed with its log key and offered to the others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fednode.errors import ReplicasAway
from fednode.replication.execution.results import Results
from fednode.replication.ordering.pool import PacketPool
from fednode.replication.packets import SignedPacket
from fednode.replication.siblings import Siblings
from fednode.tlog.signing import SigningKey
from fednode.v1 import replica_pb2 as wire

_PATIENCE_SECONDS = 5.0
_OFFERS = 3


@dataclass
class OwnRequests:
    partition: str
    key: SigningKey
    pool: PacketPool
    siblings: Siblings
    # Says whether the condition held, after some block within so many seconds.
    wait_until: Callable[[Callable[[], bool], float], bool]

    def send(self, method: str, request: bytes = b"") -> SignedPacket:
        self._offer(packet := self._sign(method, request))
        return packet

    def carry_out(self, what: str, method: str, request: bytes, results: Results) -> None:
        """Returns once this replica has carried it out, which it does once however often sent."""
        packet = self._sign(method, request)
        with results.awaiting(packet.id) as awaited:
            for _ in range(_OFFERS):
                self._offer(packet)
                if awaited.ready.wait(_PATIENCE_SECONDS):
                    break
        if awaited.answer is None or awaited.answer.HasField("failure"):
            raise self._not_agreed(what)

    def wait_for(self, what: str, holds: Callable[[], bool]) -> None:
        if not self.wait_until(holds, _PATIENCE_SECONDS):
            raise self._not_agreed(what)

    def _sign(self, method: str, request: bytes) -> SignedPacket:
        content = wire.Packet(method=method, request=request)
        return SignedPacket.sign(content, self.partition, self.key)

    def _offer(self, packet: SignedPacket) -> None:
        self.siblings.offer(packet)
        self.pool.add(packet)

    def _not_agreed(self, what: str) -> ReplicasAway:
        return ReplicasAway(f"the replicas of {self.partition} have not agreed on {what} yet")
