"""Ties stored foreign parents to cosigned anchors, while their owner can still prove it."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from fednode.errors import (
    BadProof,
    Untrusted,
)
from fednode.federation.anchoring.signer import MAX_PROOFS_ASKED
from fednode.federation.peer_calls import Contacts
from fednode.federation.witness.watcher import checkpoint_of, extends
from fednode.partition.partition import Partition
from fednode.store.store import Store
from fednode.store.tables.foreign import LaterAnchor
from fednode.store.transaction import Transaction
from fednode.tlog.checkpoint import Checkpoint
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc


class ParentBacking:
    """An anchor of an ended term proves less, so it is replaced, but only by a proven one."""

    def __init__(self, partition: Partition, contacts: Contacts) -> None:
        self._partition, self._contacts = partition, contacts
        # By the head at which a term ended, the size up to which no stored head is outdated.
        self._searched: dict[Checkpoint, int] = {}
        self._lock = threading.Lock()

    def wanting(self, owners: Sequence[PartitionEntry]) -> list[PartitionEntry]:
        """Those with a stored head that has no anchor, or an outdated one."""
        with self._partition.store.reading() as tables:
            origins = set(tables.foreign.unwitnessed_origins())
        return [one for one in owners if one.origin in origins or self._outdated(one.origin)]

    def back_with(self, anchor: VerifiedHead, owner: PartitionEntry) -> None:
        origin, store = anchor.origin, self._partition.store
        while notes := self._unwitnessed(anchor) or self._renewable(anchor):
            _tie(notes, anchor, owner, store, self._contacts)
            ends = self._partition.federation.recorded_heads(origin)
            if ends and anchor.size < ends[-1].size:
                with self._lock:
                    self._searched.pop(ends[-1], None)

    def _unwitnessed(self, anchor: VerifiedHead) -> list[bytes]:
        with self._partition.store.reading() as tables:
            return tables.foreign.unwitnessed_heads(anchor.origin, anchor.size, MAX_PROOFS_ASKED)

    def _renewable(self, anchor: VerifiedHead) -> list[bytes]:
        ends = self._partition.federation.recorded_heads(anchor.origin)
        return self._outdated(anchor.origin) if ends and anchor.size >= ends[-1].size else []

    def _outdated(self, origin: str) -> list[bytes]:
        """The next batch of heads whose anchor lies inside an ended term."""
        ends = self._partition.federation.recorded_heads(origin)
        if not ends:
            return []
        end = ends[-1]
        with self._lock, self._partition.store.reading() as tables:
            while (after := self._searched.get(end, 0)) < end.size:
                page = tables.foreign.backed_heads(origin, after, end.size, MAX_PROOFS_ASKED)
                anchors = ((note, checkpoint_of(anchor)) for _, note, anchor in page)
                if notes := [n for n, one in anchors if one.size < end.size and one not in ends]:
                    return notes
                self._searched[end] = page[-1][0] if page else end.size
        return []


def _tie(
    notes: list[bytes],
    anchor: VerifiedHead,
    owner: PartitionEntry,
    store: Store,
    contacts: Contacts,
) -> None:
    heads = [checkpoint_of(note) for note in notes]
    request = rpc.ProveRequest(
        origin=anchor.origin, old_sizes=[head.size for head in heads], new_size=anchor.size
    )

    def ask(server: PartitionEntry) -> list[list[bytes]]:
        given = [
            list(one.hashes) for one in contacts.call(server, request, rpc.ProveResponse).proofs
        ]
        if len(given) != len(heads) or not all(
            extends(head, anchor.checkpoint, proof)
            for head, proof in zip(heads, given, strict=True)
        ):
            raise BadProof(f"{server.name} did not prove that its anchor extends its earlier heads")
        return given

    proofs = contacts.first_sound(owner, ask)
    note = anchor.vouched_note.to_bytes()

    def save(transaction: Transaction) -> None:
        for head, proof in zip(heads, proofs, strict=True):
            transaction.foreign.set_later_anchor(anchor.origin, head.size, LaterAnchor(note, proof))

    store.write(save)


def drop_disowned(origin: str, federation: Federation, store: Store) -> None:
    """An anchor from a key that has since been retired gives way to one from the new key."""

    def drop(transaction: Transaction) -> None:
        for note in transaction.foreign.later_anchors(origin):
            try:
                counts = federation.check_head(note).has_quorum
            except Untrusted:
                counts = False
            if not counts:
                transaction.foreign.drop_later_anchor(origin, note)

    store.write(drop)
