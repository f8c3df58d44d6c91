"""Foreign nodes. Each replica fetches and vouches before a block, in which none calls anyone."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.admission.first_parent import answers
from fednode.errors import ReplicasAway
from fednode.federation.environment import World
from fednode.federation.exchange import Exchange, no_reply_yet
from fednode.federation.peer_calls import Contacts
from fednode.federation.proving_head import ProvingHead
from fednode.federation.witness.first_seen import Sightings
from fednode.federation.witness.watcher import Watcher
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.partition.partition import Partition
from fednode.replication.execution.own_packets import VOUCH
from fednode.replication.execution.store import ReplicaStore
from fednode.replication.own_requests import OwnRequests
from fednode.store.tables.foreign import ForeignNode
from fednode.v1 import peer_pb2 as rpc
from fednode.v1 import replica_pb2 as wire


class VouchingExchange(Exchange):
    def __init__(
        self,
        partition: Partition,
        watcher: Watcher,
        sightings: Sightings,
        contacts: Contacts,
        world: World,
        *,
        store: ReplicaStore,
        own: OwnRequests,
    ) -> None:
        super().__init__(partition, watcher, sightings, contacts, world)
        self._store, self._own = store, own

    def resolve(self, refs: set[Ref], last: ProvingHead | None = None) -> dict[Ref, ForeignNode]:
        if not self._store.is_agreed:
            return super().resolve(refs, last)
        if lacking := self._lacking(refs):
            raise ReplicasAway(f"too few replicas have fetched {min(lacking)} yet")
        return {}

    def keep(self, nodes: Sequence[ForeignNode]) -> None:
        """Returns once enough others have vouched too, and all are stored."""
        for one in nodes:
            node = rpc.ProvenNode(
                header=one.header.raw, index=one.index, inclusion=one.inclusion, body=one.body
            )
            self._own.send(VOUCH, wire.VouchedNode(node=node, head=one.head).SerializeToString())
        refs = {one.header.ref for one in nodes}
        self._own.wait_for("a foreign parent", lambda: not self._lacking(refs))

    def find_reply(self, delegation: Header) -> Ref:
        if not self._store.is_agreed:
            return super().find_reply(delegation)
        with self._store.reading() as tables:
            for _, header in tables.foreign.replies([delegation.ref.id]):
                if answers(header, delegation):
                    return header.ref
        raise no_reply_yet(delegation)

    def _lacking(self, refs: set[Ref]) -> list[Ref]:
        with self._store.reading() as tables:
            return [ref for ref in refs if tables.foreign.entry(ref) is None]
