"""Cosigning another partition's anchors. No change of keys or generation may shed history."""

from __future__ import annotations

from fednode.errors import Disputed, Forbidden
from fednode.federation.environment import World
from fednode.federation.peer_calls import Contacts
from fednode.federation.witness.watcher import Watcher, checkpoint_of, size_of
from fednode.partition.partition import Partition
from fednode.proof.trusted_core.continuity import final_heads
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.signing import cosign
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc


class Witness:
    def __init__(
        self, partition: Partition, watcher: Watcher, contacts: Contacts, world: World
    ) -> None:
        self._partition = partition
        self._watcher = watcher
        self._contacts = contacts
        self._world = world
        # Accepted heads lie on one history, so its root at a size need be proven only once.
        self._roots: dict[tuple[str, int], bytes] = {}

    def recall(self, owner: PartitionEntry, anchor: VerifiedHead | None) -> None:
        """After a restore, gossip may bring a cosignature of ours that the store has lost."""
        if (
            anchor is not None
            and self._partition.prefix in anchor.cosigned
            and anchor.size > size_of(self._watcher.seen(anchor.origin))
        ):
            self._watcher.accept(owner, anchor, {})

    def cosign(
        self, owner: PartitionEntry, head: VerifiedHead, request: rpc.WitnessRequest
    ) -> rpc.WitnessResponse:
        own, watcher = self._partition.entry, self._watcher
        if own.prefix not in owner.witnesses:
            raise Forbidden(f"{own.prefix} is no witness of {owner.prefix}")
        seen = watcher.seen(head.origin)
        seen_size = size_of(seen)
        if request.seen_size != seen_size:
            return rpc.WitnessResponse(seen=seen)
        sizes = (min(seen_size, head.size), max(seen_size, head.size))
        watcher.accept(owner, head, {sizes: request.consistency})
        self._check_recorded_heads(owner, head.checkpoint)
        if owner.replicas and head.size > size_of(watcher.of(head.origin).cosigned):
            self._check_is_anchor(owner, head)
        seconds = watcher.record_cosigned(owner, head)
        self._partition.store.confirm_writer()
        key = self._world.keys.witness_signer(own)
        line = cosign(head.note.text, key, seconds)
        cosigned = head.vouched_note.with_lines([line])
        return rpc.WitnessResponse(cosigned=cosigned.to_bytes(), seen=watcher.seen(head.origin))

    def _check_is_anchor(self, owner: PartitionEntry, head: VerifiedHead) -> None:
        """One replica can get any head signed. If it were cosigned, the anchor below never is."""
        request = rpc.ProveRequest(origin=head.origin, new_size=head.size)

        def ask(server: PartitionEntry) -> None:
            if not self._contacts.call(server, request, rpc.ProveResponse).is_anchor:
                raise Forbidden(f"the head of {head.origin} at size {head.size:,} is no anchor")

        self._contacts.first_sound(owner, ask, of_honest=True)

    def _check_recorded_heads(self, owner: PartitionEntry, anchor: Checkpoint) -> None:
        federation = self._partition.federation
        for start in federation.recorded_heads(anchor.origin)[-1:]:
            if not self._holds(owner, anchor, start):
                raise Disputed(
                    f"{anchor.origin} does not extend the head that the manifest records"
                )
        # A log that holds every final head claims to have no gap. It must then hold what we
        # cosigned too, or one of those heads was itself a fork.
        ends = final_heads(federation, owner.prefix, owner.generation)
        if all(self._holds(owner, anchor, end) for end in ends):
            for end in ends:
                ours = self._watcher.of(end.origin).cosigned
                if ours and not self._holds(owner, anchor, checkpoint_of(ours)):
                    raise Disputed(
                        f"{anchor.origin} drops entries of {end.origin} that were cosigned"
                    )

    def _holds(self, owner: PartitionEntry, anchor: Checkpoint, earlier: Checkpoint) -> bool:
        if not earlier.size or earlier.size >= anchor.size:
            return not earlier.size or (earlier.size, earlier.root) == (anchor.size, anchor.root)
        key = (anchor.origin, earlier.size)
        if key not in self._roots:
            self._roots[key] = self._watcher.root_at(owner, earlier.size, anchor).old_root
        return self._roots[key] == earlier.root
