"""A replica's calls to the others of its partition. It believes none of them alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial

from google.protobuf.message import Message

from fednode.errors import FednodeError
from fednode.federation.environment import M, World
from fednode.partition.partition import Partition
from fednode.replication.packets import SignedPacket
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import replica_pb2 as wire

_FETCH_SECONDS = 2.0


class Siblings:
    def __init__(self, name: str, partition: Partition, world: World) -> None:
        self.name = name
        self._partition, self._world = partition, world
        # By name, what each last said of itself, or why it could not be asked.
        self.progress: dict[str, wire.ProgressResponse | FednodeError] = {}

    @property
    def others(self) -> list[PartitionEntry]:
        return [one for one in self._partition.entry.servers if one.replica != self.name]

    @property
    def answering(self) -> list[wire.ProgressResponse]:
        said = (self.progress.get(one.replica) for one in self.others)
        return [one for one in said if isinstance(one, wire.ProgressResponse)]

    def call(self, other: PartitionEntry, request: Message, reply: type[M], seconds: float) -> M:
        return self._world.transport.call(other, request, reply, seconds)

    def with_each(
        self, work: Callable[[PartitionEntry], None], enough: Callable[[], bool] | None = None
    ) -> None:
        self._world.fan_out([partial(work, one) for one in self.others], enough)

    def ask_progress(self) -> None:
        """With each one's root at one size, since under load they seldom stand at the same."""
        sizes = sorted((one.size for one in self.answering), reverse=True)
        reached = sizes[self._partition.entry.lying_replicas :] or [0]
        size = min(self._partition.store.size, reached[0])

        def ask(other: PartitionEntry) -> None:
            request, seconds = wire.ProgressRequest(size=size), self._world.call_deadline
            try:
                said = self.call(other, request, wire.ProgressResponse, seconds)
                self.progress[other.replica] = said
            except FednodeError as error:
                self.progress[other.replica] = error

        self.with_each(ask)

    def offer(self, packet: SignedPacket) -> None:
        """It waits for nobody."""

        def send(other: PartitionEntry) -> None:
            request = wire.OfferRequest(packet=packet.raw)
            self.call(other, request, wire.OfferResponse, self._world.parent_deadline)

        self.with_each(send, lambda: True)

    def fetch(self, ids: Sequence[bytes], room: int) -> list[SignedPacket]:
        wanted, found = set(ids), dict[bytes, SignedPacket]()
        # The engine waits for this, and a liar could give its packets one at a time.
        deadline = time.monotonic() + _FETCH_SECONDS

        def ask(other: PartitionEntry) -> None:
            while (missing := wanted - {*found}) and time.monotonic() < deadline:
                request = wire.FetchPacketsRequest(ids=missing)
                given = self.call(other, request, wire.FetchPacketsResponse, _FETCH_SECONDS).packets
                sound = {one.id: one for one in map(SignedPacket, given) if one.id in missing}
                found.update(sound)
                if not sound or sum(len(one.raw) for one in [*found.values()]) > room:
                    return

        self.with_each(ask, lambda: len(found) == len(wanted))
        return [*found.values()]
