"""What a replica answers to the other members, and to none of its own partition."""

from __future__ import annotations

from fednode.errors import Forbidden
from fednode.federation.service import PeerService
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc


class OtherMembersService(PeerService):
    def resolve(self, caller: PartitionEntry, request: rpc.ResolveRequest) -> rpc.ResolveResponse:
        """Each call asks every sibling to sign, so one could take all threads by not answering."""
        self._refuse_sibling(caller)
        return super().resolve(caller, request)

    def witness(self, caller: PartitionEntry, request: rpc.WitnessRequest) -> rpc.WitnessResponse:
        """A sibling can get any head signed, which would be kept as this log's newest anchor."""
        self._refuse_sibling(caller)
        return super().witness(caller, request)

    def _refuse_sibling(self, caller: PartitionEntry) -> None:
        if caller.prefix == self._partition.prefix:
            raise Forbidden(f"{caller.name} is a replica of this partition, and no other member")
