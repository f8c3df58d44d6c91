"""What a replica answers to clients."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from fednode.errors import Forbidden, NoAnswer, Unreachable, UnresolvedParent
from fednode.federation.delegation_messages import receive
from fednode.graph.user_input import is_meant_as_ref
from fednode.partition.auth.caller import Caller
from fednode.partition.log_end import wait_for_more
from fednode.partition.partition import check_received
from fednode.partition.query import may_cite
from fednode.replication import handling
from fednode.replication.addresses import addresses_of
from fednode.replication.execution.api import request_in
from fednode.replication.execution.store import NeedsOrder, View
from fednode.replication.own_pages import own_pages
from fednode.replication.packets import LIFE, SignedPacket, public_text
from fednode.replication.replica import OpenReplica
from fednode.rpc.declarations import CallScope
from fednode.rpc.methods import Service, method_for
from fednode.v1 import api_pb2 as api
from fednode.v1 import replica_pb2 as wire

# The client asks again, and so learns whether its packet has a block.
_ANSWER_SECONDS = 3.0


@dataclass
class ReplicaService(Service):
    """Its caller is the public key that a call shows, which has been found to be a token's."""

    callers_have = CallScope.ANY_TOKEN

    replica: OpenReplica
    # Is given the method of each packet that is answered, the code, and the seconds.
    observe: Callable[[str, str, float], None] | None = None

    def identify(self, shown: str) -> str:
        if not self.replica.executor.has_state:
            raise Unreachable(f"{self.replica.name} is being rebuilt", cause=handling.REBUILDING)
        self.replica.coordinator.partition.access.caller(shown)
        return shown

    def ask(self, shown: str, request: wire.AskRequest) -> wire.AskResponse:
        began, packet = time.monotonic(), self._packet(shown, request.packet)
        partition = self.replica.coordinator.partition
        content = packet.opened(partition.prefix)
        if content.method != handling.IDENTIFY:
            self._prepare(self.replica.api.caller_of(packet), content)
        if content.method in handling.OWN_WORDS:
            response = wire.AskResponse(answer=self._own_word(packet, request))
        elif content.method in handling.WRITES or request.in_order:
            response = self._in_order(packet)
        else:
            response = self._read(packet, self.replica.store.new_view())
        if self.observe and not response.waits:
            code = response.answer.failure.code or "ok"
            self.observe(content.method, code, time.monotonic() - began)
        if partition.federation.version > request.manifest_version:
            response.roster.manifest_version = partition.federation.version
            for one in addresses_of(partition.entry):
                response.roster.replicas.add(
                    name=one.name, address=one.address, certificate=one.certificate
                )
        return response

    def watch(self, shown: str, request: wire.WatchRequest) -> wire.WatchResponse:
        packet, store = self._packet(shown, request.packet), self.replica.store
        asked = request_in(packet.opened(self.replica.coordinator.partition.prefix))
        if isinstance(asked, api.WaitRequest):
            self.replica.executor.wait_until(lambda: store.size >= asked.size, _ANSWER_SECONDS)
            wait_for_more(store, asked, self.replica.api.caller_of(packet))
        return wire.WatchResponse()

    def more(self, shown: str, request: wire.MoreRequest) -> wire.MoreResponse:
        return wire.MoreResponse(answer=self.replica.reads.more(shown, request.cursor))

    def _packet(self, shown: str, raw: bytes) -> SignedPacket:
        packet = SignedPacket(raw)
        content = packet.opened(self.replica.coordinator.partition.prefix)
        if public_text(packet.key) != shown:
            raise Forbidden("the request is signed by another token than the call shows")
        if abs(content.expires - LIFE - time.time_ns() // 1000) > LIFE:
            raise NoAnswer(
                "this machine's clock is more than two minutes from the replicas'",
                remedy="Set the clock, and send the request again.",
            )
        return packet

    def _prepare(self, caller: Caller, content: wire.Packet) -> None:
        """Refuses what no block need hold, and fetches what no block may."""
        coordinator, request = self.replica.coordinator, request_in(content)
        if needs := method_for(request).declared.needs:
            self.replica.api.check_scope(caller, needs)
        if isinstance(request, api.ReceiveRequest):
            receive(coordinator, request.ref, caller, reply_to=request.reply_to)
        elif isinstance(request, api.CommitRequest):
            own = f"{coordinator.partition.prefix}@"
            names = (parent.name for proposal in request.proposals for parent in proposal.parents)
            if any(is_meant_as_ref(name) and not name.startswith(own) for name in names):
                self._fetch_parents(caller, request)

    def _fetch_parents(self, caller: Caller, request: api.CommitRequest) -> None:
        """Only those that a single peer would fetch and keep for this caller."""
        partition, exchange = self.replica.coordinator.partition, self.replica.coordinator.exchange
        check_received(request.proposals, {})
        found = exchange.resolve(partition.draft(request.proposals, caller)[1])
        with partition.store.reading() as tables:
            for ref, node in found.items():
                if not may_cite(tables, node.header, caller):
                    raise UnresolvedParent(f"{ref.partition} has no node {ref}")
        exchange.keep([*found.values()])

    def _own_word(self, packet: SignedPacket, request: wire.AskRequest) -> wire.Answer:
        pages = own_pages(self.replica, packet, request)
        return self.replica.reads.begin(public_text(packet.key), pages, None)

    def _in_order(self, packet: SignedPacket) -> wire.AskResponse:
        pool = self.replica.pool
        with self.replica.executor.results.awaiting(packet.id) as awaited:
            if not awaited.ready.is_set():
                pool.add(packet)
                awaited.ready.wait(_ANSWER_SECONDS)
            view, awaited.view = awaited.view, None
        if view is not None:
            return self._read(packet, view)
        if awaited.answer is not None:
            return wire.AskResponse(answer=awaited.answer)
        is_ahead = pool.height_of(packet.id) > self.replica.executor.height
        return wire.AskResponse(waits=handling.LISTED if is_ahead else handling.UNLISTED)

    def _read(self, packet: SignedPacket, view: View) -> wire.AskResponse:
        pages = self.replica.api.pages(packet)
        try:
            answer = self.replica.reads.begin(public_text(packet.key), pages, view)
        except NeedsOrder:
            return wire.AskResponse(waits=handling.NEEDS_ORDER)
        return wire.AskResponse(answer=answer)
