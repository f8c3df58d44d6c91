"""What this peer has seen of the other logs.

Invariant: all the heads of one log that we accepted, by exchange or as a witness, lie on one
history, and the furthest is on disk before anything rests on it.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from fednode.errors import BadProof, Closed, Disputed, FednodeError, Forbidden, UnpinnedCertificate
from fednode.federation.contacts import Contacts
from fednode.federation.world import World
from fednode.graph.times import SECOND
from fednode.partition.partition import Partition
from fednode.store.heads import Watch
from fednode.tlog.checkpoint import Checkpoint, cosign
from fednode.tlog.merkle import verify_extends
from fednode.tlog.note import Note
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc

OK, UNRECONCILED = "ok", "unreconciled"

# Consistency proofs that came unasked, by their two sizes.
Proofs = Mapping[tuple[int, int], Sequence[bytes]]

_log = logging.getLogger(__name__)


class Watcher:
    def __init__(self, partition: Partition, contacts: Contacts, world: World) -> None:
        self._partition = partition
        self._contacts = contacts
        self._world = world
        self._lock = threading.Lock()
        # By log, the last few older heads that were found to lie on its history.
        self._joined: dict[str, deque[Checkpoint]] = defaultdict(lambda: deque(maxlen=4))
        with partition.store.reading() as tables:
            self._watches: dict[str, Watch] = defaultdict(Watch, tables.heads.watches())

    def seen(self, origin: str) -> bytes:
        return self._watches.get(origin, Watch()).seen

    def state(self, origin: str) -> str:
        return UNRECONCILED if self._watches.get(origin, Watch()).disputed else OK

    def check_undisputed(self, origin: str) -> None:
        if (state := self.state(origin)) != OK:
            raise Disputed(f"{origin} is {state}: its owner has signed heads that do not agree")

    def accept(self, owner: PartitionEntry, head: VerifiedHead, proofs: Proofs) -> None:
        """Returns only once `head` lies on the one history that this peer has seen."""
        while True:
            self.check_undisputed(head.origin)
            seen = self.seen(head.origin)
            if head.checkpoint in tuple(self._joined[head.origin]):
                return
            if seen:
                self._join(owner, head, seen, proofs)
                if head.size <= checkpoint_of(seen).size:
                    self._joined[head.origin].append(head.checkpoint)
                    return
            with self._lock:
                watch = self._watches[head.origin]
                # Otherwise another thread has moved on, and the head must be joined to that.
                if watch.seen == seen:
                    self._put(head.origin, watch._replace(seen=head.vouched_note.to_bytes()))
                    return

    def settle(self, owner: PartitionEntry) -> None:
        """Gives the owner of a disputed log another chance to reconcile its heads."""
        watch = self._watches.get(owner.origin, Watch())
        if watch.disputed:
            head = self._partition.federation.check_head(watch.disputed)
            self._join(owner, head, watch.seen, {})
            with self._lock:
                self._put(owner.origin, self._watches[owner.origin]._replace(disputed=b""))
            self.accept(owner, head, {})

    def witness(self, owner: PartitionEntry, request: rpc.WitnessRequest) -> rpc.WitnessResponse:
        own = self._partition.entry
        head = self._partition.federation.check_head(request.anchor)
        if head.origin != owner.origin or own.prefix not in owner.witnesses:
            raise Forbidden(f"{own.prefix} is no witness of {head.origin} for {owner.prefix}")
        seen = self.seen(head.origin)
        seen_size = checkpoint_of(seen).size if seen else 0
        if request.seen_size != seen_size:
            return rpc.WitnessResponse(seen=seen)
        sizes = (min(seen_size, head.size), max(seen_size, head.size))
        self.accept(owner, head, {sizes: request.consistency})
        key = self._world.keys.witness_signer(own)
        line = cosign(head.note.text, key, self._world.clock() // SECOND)
        with self._lock:
            self.check_undisputed(head.origin)
            watch = self._watches[head.origin]
            if watch.cosigned and head.size < checkpoint_of(watch.cosigned).size:
                raise Forbidden(f"{own.prefix} has cosigned a later anchor of {head.origin}")
            self._put(head.origin, watch._replace(cosigned=head.vouched_note.to_bytes()))
        cosigned = head.vouched_note.with_lines([line])
        return rpc.WitnessResponse(cosigned=cosigned.to_bytes(), seen=watch.seen)

    def _join(self, owner: PartitionEntry, head: VerifiedHead, seen: bytes, proofs: Proofs) -> None:
        old, new = sorted((checkpoint_of(seen), head.checkpoint), key=lambda one: one.size)
        given = () if old.size in (0, new.size) else proofs.get((old.size, new.size))
        if given is not None and extends(old, new, given):
            return
        try:
            if old.size < new.size and extends(old, new, self._ask_proof(owner, old, new).hashes):
                return
        except FednodeError as error:
            # Silence proves nothing. An answer that is no proof is a refusal to reconcile.
            if error.retryable or isinstance(error, UnpinnedCertificate | Closed):
                raise
        with self._lock:
            watch = self._watches[head.origin]
            if not watch.disputed:
                _log.error("%s did not reconcile sizes %d and %d", head.origin, old.size, new.size)
                self._put(head.origin, watch._replace(disputed=head.vouched_note.to_bytes()))
        self.check_undisputed(head.origin)

    def _ask_proof(
        self, owner: PartitionEntry, old: Checkpoint, new: Checkpoint
    ) -> rpc.ConsistencyProof:
        request = rpc.ProveRequest(origin=new.origin, old_sizes=[old.size], new_size=new.size)
        proofs = self._contacts.call(owner, request, rpc.ProveResponse).proofs
        return proofs[0] if proofs else rpc.ConsistencyProof()

    def _put(self, origin: str, watch: Watch) -> None:
        if watch != self._watches[origin]:
            self._partition.store.write(lambda tables: tables.heads.put_watch(origin, watch))
            self._watches[origin] = watch


def checkpoint_of(note: bytes) -> Checkpoint:
    """For a note that was verified before it was stored."""
    return Checkpoint.parse(Note.parse(note).text)


def extends(old: Checkpoint, new: Checkpoint, proof: Sequence[bytes]) -> bool:
    try:
        verify_extends(old.size, new.size, old.root, new.root, proof)
    except BadProof:
        return False
    return True
