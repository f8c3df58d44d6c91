"""One replica in its federation. Each gossips, witnesses and anchors for itself."""

from __future__ import annotations

from fednode.federation.anchoring.anchoring import Anchoring
from fednode.federation.coordinator import Coordinator
from fednode.federation.environment import World
from fednode.federation.exchange import Exchange
from fednode.partition.partition import Partition
from fednode.replication.execution.own_packets import MANIFEST
from fednode.replication.execution.store import ReplicaStore
from fednode.replication.federating.anchoring import AgreedAnchoring
from fednode.replication.federating.exchange import VouchingExchange
from fednode.replication.federating.signer import QuorumSigner
from fednode.replication.own_requests import OwnRequests


class ReplicaCoordinator(Coordinator):
    signer: QuorumSigner
    anchoring: AgreedAnchoring

    def __init__(
        self, partition: Partition, world: World, store: ReplicaStore, own: OwnRequests
    ) -> None:
        self._store, self._own = store, own
        super().__init__(partition, world, self._offer_manifest)

    def _offer_manifest(self, file: bytes) -> None:
        self._own.send(MANIFEST, file)

    def _new_signer(self) -> QuorumSigner:
        return QuorumSigner(self.partition, self.contacts, self.world, self._store, self._own)

    def _new_anchoring(self) -> Anchoring:
        parts = self.partition, self.signer, self.book, self.contacts, self.world
        return AgreedAnchoring(*parts, own=self._own)

    def _new_exchange(self) -> Exchange:
        parts = self.partition, self.watcher, self.sightings, self.contacts, self.world
        return VouchingExchange(*parts, store=self._store, own=self._own)
