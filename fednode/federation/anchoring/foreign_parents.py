"""Ties stored foreign parents to cosigned anchors, while their owner can still prove it."""

from __future__ import annotations

from fednode.errors import (
    BadProof,
    Untrusted,
)
from fednode.federation.anchoring.signer import MAX_PROOFS_ASKED
from fednode.federation.peer_calls import Contacts
from fednode.federation.witness.watcher import checkpoint_of, extends
from fednode.store.store import Store
from fednode.store.tables.foreign import LaterAnchor
from fednode.store.transaction import Transaction
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc


def back_with(
    anchor: VerifiedHead, owner: PartitionEntry, store: Store, contacts: Contacts
) -> bool:
    """Does one batch, and says whether there may be more."""
    with store.reading() as tables:
        notes = tables.foreign.unwitnessed_heads(anchor.origin, anchor.size, MAX_PROOFS_ASKED)
    if not notes:
        return False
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
    return len(notes) == MAX_PROOFS_ASKED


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
