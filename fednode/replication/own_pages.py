"""A replica's side of the answers that rest on what it alone has heard."""

from __future__ import annotations

from collections.abc import Iterator

from google.protobuf.message import Message

from fednode.errors import InvalidInput, ReplicasAway
from fednode.federation.anchoring import for_disclosure
from fednode.graph import kinds
from fednode.partition.disclosure.scope import Terms
from fednode.peer.api.evidence import pages_of
from fednode.proof.bundle_request import RUNS, Ask
from fednode.replication.execution.api import request_in
from fednode.replication.monitoring.standing import standings
from fednode.replication.packets import SignedPacket
from fednode.replication.replica import OpenReplica
from fednode.trust.heads import VerifiedHead
from fednode.v1 import api_pb2 as api
from fednode.v1 import replica_pb2 as wire

_CATCH_UP_SECONDS = 0.5
_COVER_SECONDS = 10.0


def own_pages(
    replica: OpenReplica, packet: SignedPacket, asked: wire.AskRequest
) -> Iterator[Message]:
    """For a caller whose scope has been checked."""
    coordinator, executor = replica.coordinator, replica.executor
    request = request_in(packet.opened(coordinator.partition.prefix))
    # Another replica may have acknowledged what this one is about to carry out.
    decided = replica.chain.last_listing
    executor.wait_until(lambda: executor.height >= decided, _CATCH_UP_SECONDS)
    if not executor.wait_until(lambda: replica.store.size >= asked.covers, _COVER_SECONDS):
        raise ReplicasAway(f"{replica.name} is behind")
    if isinstance(request, api.DiscloseRequest | api.AnchorRequest) and not asked.anchor:
        coordinator.anchoring.await_census(asked.covers)
    if isinstance(request, api.DiscloseRequest) and asked.anchor and request.HasField("ask"):
        reach = replica.api.caller_of(packet).lineage or coordinator.partition.prefix
        terms, anchor = Terms.of(reach, request.fields, reach), _confirmed(replica, asked.anchor)
        ask = Ask.of(request.ask)
        yield from pages_of(for_disclosure.disclose_at(coordinator, ask, terms, anchor))
    elif isinstance(request, api.DiscloseRequest | api.AnchorRequest) and asked.anchor:
        yield api.AnchorResponse(note=_confirmed(replica, asked.anchor).vouched_note.to_bytes())
    elif isinstance(request, api.DiscloseRequest):
        # An absence is worth no more than the time that it is proven for.
        max_age = 0 if Ask.of(request.ask).show == RUNS else 1
        coordinator.anchoring.anchor()
        anchor = coordinator.anchoring.collect(max_age=max_age)
        yield api.AnchorResponse(note=anchor.vouched_note.to_bytes())
    else:
        for page in replica.api.pages(packet):
            if isinstance(page, api.StatusResponse | api.ListMembersResponse):
                page.replicas.extend(standings(replica))
            yield page


def _confirmed(replica: OpenReplica, note: bytes) -> VerifiedHead:
    """Replicas sign a head of any size, and only one that ends in a census is an anchor."""
    partition = replica.coordinator.partition
    head = partition.federation.check_head(note)
    if head.origin == partition.entry.origin and head.size:
        replica.coordinator.signer.check_held(head)
        with partition.store.reading() as tables:
            if tables.nodes.at(head.size - 1).header.core.kind == kinds.CENSUS:
                return head
    raise InvalidInput(f"that head is no anchor of {partition.prefix}")
