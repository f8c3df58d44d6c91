"""What this peer answers to the others. The transport has already established who is calling."""

from __future__ import annotations

from fednode.admission.state import CLOSED
from fednode.errors import Forbidden, NotFound
from fednode.federation.anchoring.signer import MAX_PROOFS_ASKED
from fednode.federation.call_limits import RateLimit
from fednode.federation.coordinator import Coordinator
from fednode.federation.exchange import MAX_IDS_ASKED, is_message_to
from fednode.federation.gossip import MAX_RUMOURS
from fednode.graph.names import delegated_lineage
from fednode.rpc.declarations import CallScope
from fednode.rpc.methods import Service
from fednode.tlog.inclusion import inclusion_proof
from fednode.tlog.proving import consistency_proof
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc

_RESPONSE_BYTES = 4 * 2**20


class PeerService(Service):
    callers_have = CallScope.PEER

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._partition = coordinator.partition
        # Apart, so that a caller with much to tell can still get proofs and cosignatures.
        self._proving, self._witnessing, self._gossiping = (
            RateLimit(coordinator.world.clock) for _ in range(3)
        )

    def resolve(self, caller: PartitionEntry, request: rpc.ResolveRequest) -> rpc.ResolveResponse:
        signer = self._coordinator.signer
        seen_size = signer.hear(caller.name, request.seen)
        self._partition.hold.check_may_serve()
        head = signer.head()
        reply = rpc.ResolveResponse(head=head.note)
        held = 0
        with self._partition.store.reading() as tables:
            read = tables.tree.reader()
            reply.consistency.extend(consistency_proof(seen_size, head.size, read))
            for id in request.ids[:MAX_IDS_ASKED]:
                reply.answered += 1
                entry = tables.nodes.by_id(id)
                # "Not yours" and "not there" get the same answer.
                if (
                    entry is None
                    or entry.position >= head.size
                    or caller.prefix not in entry.header.core.audience
                ):
                    continue
                message = is_message_to(entry.header, caller.prefix)
                node = reply.nodes.add(
                    header=entry.header.raw,
                    index=entry.position,
                    inclusion=inclusion_proof(entry.position, head.size, read),
                    body=tables.nodes.body(entry) if message else None,
                )
                held += node.ByteSize()
                if held > _RESPONSE_BYTES:
                    break
        return reply

    def find_reply(
        self, caller: PartitionEntry, request: rpc.FindReplyRequest
    ) -> rpc.FindReplyResponse:
        self._partition.hold.check_may_serve()
        lineage = delegated_lineage(self._partition.prefix, request.delegation[:64])
        with self._partition.store.reading() as tables:
            reply = tables.nodes.marked(CLOSED, lineage)
        if reply is None or not is_message_to(reply.header, caller.prefix):
            return rpc.FindReplyResponse()
        return rpc.FindReplyResponse(reply=reply.header.ref.id)

    def prove(self, caller: PartitionEntry, request: rpc.ProveRequest) -> rpc.ProveResponse:
        if request.origin != self._partition.entry.origin:
            raise NotFound(
                f"{self._partition.prefix} does not keep the log {request.origin!r:.300}"
            )
        self._proving.spend(caller.name, 1 + min(len(request.old_sizes), MAX_PROOFS_ASKED) / 20)
        proofs = self._coordinator.signer.prove(request.old_sizes, request.new_size)
        is_anchor = not proofs and self._partition.ends_in_census(request.new_size)
        return rpc.ProveResponse(proofs=proofs, is_anchor=is_anchor)

    def last_seen(
        self, _caller: PartitionEntry, request: rpc.LastSeenRequest
    ) -> rpc.LastSeenResponse:
        watch = self._coordinator.watcher.of(request.origin)
        return rpc.LastSeenResponse(seen=watch.seen, cosigned=watch.cosigned)

    def witness(self, caller: PartitionEntry, request: rpc.WitnessRequest) -> rpc.WitnessResponse:
        self._witnessing.spend(caller.name, 1)
        coordinator = self._coordinator
        # An old copy has forgotten its later cosignatures, and could give one to a second history.
        self._partition.hold.check_may_serve()
        head = self._partition.federation.check_head(request.anchor)
        if head.origin != caller.origin:
            raise Forbidden(f"{head.origin} is not the log that {caller.prefix} keeps now")
        try:
            coordinator.witness.recall(caller, coordinator.book.of(head.origin).witnessed)
            return coordinator.witness.cosign(caller, head, request)
        finally:
            # Cosigned or not, it is a signed head that the others should be able to compare.
            coordinator.book.add(head)

    def gossip(self, caller: PartitionEntry, request: rpc.GossipRequest) -> rpc.GossipResponse:
        self._gossiping.spend(caller.name, 1 + min(len(request.rumours), MAX_RUMOURS))
        return self._coordinator.gossip.answer(caller, request)
