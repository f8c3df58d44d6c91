"""One peer in its federation: the parts, and the rounds that keep them up to date."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fednode.federation.anchor_book import AnchorBook
from fednode.federation.anchoring import Anchoring
from fednode.federation.backing import back_with
from fednode.federation.contacts import Contacts
from fednode.federation.exchange import Exchange
from fednode.federation.gossip import Gossip
from fednode.federation.rumours import Rumours
from fednode.federation.signer import Signer
from fednode.federation.watcher import Watcher
from fednode.federation.world import World
from fednode.partition.caller import Caller
from fednode.partition.commit import Receipt
from fednode.partition.partition import Partition
from fednode.trust.federation import Federation
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import api_pb2 as api
from fednode.v1 import peer_pb2 as rpc


class Member:
    def __init__(self, partition: Partition, world: World) -> None:
        self.partition = partition
        self.world = world
        self.contacts = contacts = Contacts(world)
        self.rumours = Rumours()
        self.signer = Signer(partition, contacts, world)
        self.watcher = Watcher(partition, contacts, world)
        self.book = AnchorBook(partition, self.rumours)
        self.anchoring = Anchoring(partition, self.signer, self.book, contacts, world)
        self.exchange = Exchange(partition, self.watcher, contacts, world)
        self.gossip = Gossip(self.rumours, self._learn, contacts, world)
        self.others = self._list_others()

    def commit(self, proposals: Sequence[api.Proposal], caller: Caller) -> list[Receipt]:
        self.signer.check_not_frozen()
        return self.partition.commit(proposals, caller, self.exchange.resolve)

    def join(self, federation: Federation) -> None:
        self.partition.join(federation)
        self.others = self._list_others()
        self.book.reload()

    def anchor_round(self) -> None:
        if self.anchoring.is_behind:
            self.anchoring.anchor()
        self.witness_round()

    def witness_round(self) -> None:
        """Brings witnesses that were away up to date."""
        if self.anchoring.newest is not None:
            self.anchoring.collect(patient=True)
        elif not self.signer.is_cleared():
            self.signer.ask_witnesses()

    def gossip_round(self) -> None:
        self.gossip.round(self.others)

    def evidence_round(self) -> None:
        """Joins what gossip brought to what this peer has seen for itself."""
        due = [
            owner
            for owner in self.others
            if self.watcher.seen(owner.origin) and self.contacts.is_due(owner.prefix)
        ]
        self.world.fan_out([partial(self._reconcile, owner) for owner in due])

    def back_foreign_parents(self) -> None:
        """Before a disclosure: asks the owners in reach for the anchors that it would lack."""
        with self.partition.store.reading() as tables:
            origins = set(tables.foreign.unwitnessed_origins())

        def refresh(owner: PartitionEntry) -> None:
            self.gossip.exchange(owner)
            self._reconcile(owner)

        owners = [
            one for one in self.others if one.origin in origins and self.contacts.is_due(one.prefix)
        ]
        self.world.fan_out([partial(refresh, owner) for owner in owners])

    def _reconcile(self, owner: PartitionEntry) -> None:
        self.watcher.settle(owner)
        newest, witnessed = self.book.of(owner.origin)
        for anchor in (witnessed, newest):
            if anchor is not None:
                self.watcher.accept(owner, anchor, {})
        while witnessed and back_with(witnessed, owner, self.partition.store, self.contacts):
            pass

    def _learn(self, rumour: rpc.Rumour) -> None:
        if rumour.anchor:
            head = self.partition.federation.check_head(rumour.anchor)
            if head.origin == self.partition.entry.origin:
                self.signer.check_held(head)
                # A relay cannot tell an anchor from a head that was signed for an exchange.
                if not self.partition.ends_in_census(head.size):
                    return
            self.book.add(head)

    def _list_others(self) -> list[PartitionEntry]:
        entries = self.partition.federation.current.partitions
        return [entries[prefix] for prefix in sorted(entries) if prefix != self.partition.prefix]
