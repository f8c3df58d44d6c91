"""The single peer's API, called with a packet."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from fednode.errors import InvalidInput, NotWithReplicas
from fednode.partition.auth.caller import Caller
from fednode.partition.census import take_census
from fednode.partition.log_end import news_now
from fednode.peer.api.service import ApiService
from fednode.replication import handling
from fednode.replication.addresses import addresses_of
from fednode.replication.packets import SignedPacket, public_text
from fednode.rpc import methods
from fednode.rpc.handlers import parse
from fednode.v1 import api_pb2 as api
from fednode.v1 import replica_pb2 as wire

_SERVED = handling.WRITES | handling.READS | handling.OWN_WORDS


def request_in(content: wire.Packet) -> Message:
    if content.method not in _SERVED or content.method == handling.IDENTIFY:
        why = handling.REFUSED.get(content.method, "they do not know this call")
        raise NotWithReplicas(f"replicas do not serve {content.method:.40}: {why}")
    shape = methods.API.methods_by_name[content.method].input_type
    return parse(GetMessageClass(shape), content.request)


@dataclass
class ReplicaApi(ApiService):
    # Of the packet that is being carried out. Blocks run one at a time.
    _new_key: str = field(default="", init=False)

    def caller_of(self, packet: SignedPacket) -> Caller:
        partition = self.coordinator.partition
        packet.opened(partition.prefix)
        return partition.access.caller(public_text(packet.key))

    def pages(self, packet: SignedPacket) -> Iterator[Message]:
        caller, content = self.caller_of(packet), packet.opened(self.coordinator.partition.prefix)
        if content.method == handling.IDENTIFY:
            yield wire.IdentifiedCaller(
                scope=caller.scope,
                actor=caller.actor,
                lineage=caller.lineage,
                expires=caller.expires,
                roles=caller.roles,
            )
            return
        request = request_in(content)
        if isinstance(request, api.CreateTokenRequest):
            self._new_key = content.new_key
        answer = self.dispatch(methods.method_for(request), caller, request)
        yield from [answer] if isinstance(answer, Message) else answer

    def commit(self, caller: Caller, request: api.CommitRequest) -> Any:
        if any(proposal.spliced for proposal in request.proposals):
            raise NotWithReplicas("replicas take each value whole")
        return super().commit(caller, request)

    def wait(self, caller: Caller, request: api.WaitRequest) -> api.WaitResponse:
        """The client has done its waiting, by `Watch`."""
        return news_now(self.coordinator.partition.store, request, caller)

    def _token_secret(self) -> str:
        if not self._new_key:
            raise InvalidInput("the request has no key for the new token")
        return self._new_key

    def _anchor_for_grant(self) -> None:
        take_census(self.coordinator.partition.store, self.coordinator.partition.events)

    def _whereabouts(self) -> dict[str, Any]:
        partition = self.coordinator.partition
        return {
            "partition": partition.prefix,
            "address": "",
            "certificate": "",
            "replicas": addresses_of(partition.entry),
            "manifest_version": partition.federation.version,
        }
