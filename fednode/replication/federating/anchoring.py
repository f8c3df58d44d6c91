"""Anchors of a replicated log. Once f+1 replicas ask for a census, each anchors at it."""

from __future__ import annotations

from fednode.federation.anchoring.anchoring import Anchoring
from fednode.federation.anchoring.newest import AnchorBook
from fednode.federation.anchoring.signer import HeadSigner
from fednode.federation.environment import World
from fednode.federation.peer_calls import Contacts
from fednode.graph.times import SECOND
from fednode.partition.partition import Partition
from fednode.replication.execution.own_packets import CENSUS, size_with_census
from fednode.replication.own_requests import OwnRequests
from fednode.tlog.frontier import Frontier
from fednode.v1 import replica_pb2 as wire


class AgreedAnchoring(Anchoring):
    def __init__(
        self,
        partition: Partition,
        signer: HeadSigner,
        book: AnchorBook,
        contacts: Contacts,
        world: World,
        *,
        own: OwnRequests,
    ) -> None:
        super().__init__(partition, signer, book, contacts, world)
        self._own = own

    def ask_if_due(self, seconds: float) -> None:
        """By the last census's time, or n replicas would take n times as many."""
        store, size = self._partition.store, self._census_size()
        with store.reading() as tables:
            last = tables.nodes.at(size - 1).header.core.time if size else 0
        if store.size > size and self._world.clock() - last >= seconds * SECOND:
            self._ask_for_census(store.size)

    def follow_census(self) -> None:
        with self._lock:
            newest, size = self.newest, self._census_size()
            if size <= (0 if newest is None else newest.size):
                return
            self._anchor_at(self._log_of(size))
        self.collect(patient=True)

    def await_census(self, covers: int) -> None:
        """A client names one size to all, so that the f+1 whom a census takes all want it."""
        size = max(covers, 1)
        if self._census_size() < size:
            self._ask_for_census(size)
            self._own.wait_for("a census", lambda: self._census_size() >= size)

    def _log_with_census(self) -> Frontier:
        self.await_census(1)
        return self._log_of(self._census_size())

    def _ask_for_census(self, covers: int) -> None:
        self._own.send(CENSUS, wire.CensusWanted(covers=covers).SerializeToString())

    def _census_size(self) -> int:
        with self._partition.store.reading() as tables:
            return size_with_census(tables)

    def _log_of(self, size: int) -> Frontier:
        with self._partition.store.reading() as tables:
            return Frontier.read(size, tables.tree.reader())
