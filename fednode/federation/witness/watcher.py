"""What this peer has seen of the other logs.

Invariant: all the heads of one log that we accepted, by exchange or as a witness, lie on one
history, and the furthest is on disk before anything rests on it.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from fednode.errors import (
    BadProof,
    Closed,
    Disputed,
    FednodeError,
    RetiredKey,
    StorageFailure,
    UnpinnedCertificate,
    Untrusted,
)
from fednode.federation.gossip import Rumours
from fednode.federation.peer_calls import Contacts
from fednode.federation.witness.first_seen import Sightings
from fednode.partition.partition import Partition
from fednode.proof.forks import Fork, check_fork, fork_proof
from fednode.proof.trusted_core.continuity import final_heads
from fednode.store.tables.log import WatchedHeads
from fednode.store.transaction import Transaction
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.merkle import verify_extends
from fednode.tlog.note import Note
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import peer_pb2 as rpc

OK, UNRECONCILED, FORKED = "ok", "unreconciled", "forked"

# Consistency proofs that came unasked, by their two sizes.
Proofs = Mapping[tuple[int, int], Sequence[bytes]]

_log = logging.getLogger(__name__)


class Forks:
    """The fork proofs that this peer holds. One convicts a log for good."""

    def __init__(self, partition: Partition, rumours: Rumours) -> None:
        self._partition = partition
        self._rumours = rumours
        self._lock = threading.Lock()
        self._proofs: dict[str, bytes] = {}
        with partition.store.reading() as tables:
            for origin, proof in tables.heads.forks().items():
                self._publish(origin, proof)

    def of(self, origin: str) -> bytes:
        return self._proofs.get(origin, b"")

    def add(self, proof: bundle.Fork) -> Fork:
        """Raises unless it holds. Of several for one log, every peer keeps the same one."""
        federation = self._partition.federation
        fork = check_fork(proof, federation)
        origin = fork.larger.origin
        # The thief of a replaced key can make such a proof at will, so it must stop no log.
        if fork.key != federation.log_keys(origin)[-1] and not fork.is_vouched:
            raise RetiredKey(f"the key that forked {origin} has been replaced")
        kept = fork.proof.SerializeToString()
        with self._lock:
            held = self.of(origin)
            if not held or kept < held:
                self._partition.store.write(lambda tables: tables.heads.put_fork(origin, kept))
                self._publish(origin, kept)
        if not held:
            _log.error("%s", fork)
        return fork

    def _publish(self, origin: str, proof: bytes) -> None:
        self._proofs[origin] = proof
        self._rumours.put(f"fork {origin}", rpc.Rumour(fork=bundle.Fork.FromString(proof)))


class Watcher:
    def __init__(
        self, partition: Partition, forks: Forks, contacts: Contacts, sightings: Sightings
    ) -> None:
        self._partition = partition
        self._forks = forks
        self._contacts = contacts
        self._sightings = sightings
        self._lock = threading.Lock()
        # By log, the last few older heads that were found to lie on its history.
        self._joined: dict[str, deque[Checkpoint]] = defaultdict(lambda: deque(maxlen=4))
        # Logs whose last write failed. It may still have been stored, with nodes that rest on it.
        self._in_doubt: set[str] = set()
        with partition.store.reading() as tables:
            self._watches = tables.heads.watches()

    def of(self, origin: str) -> WatchedHeads:
        return self._watches.get(origin, WatchedHeads())

    def seen(self, origin: str) -> bytes:
        return self.of(origin).seen

    def state(self, owner: PartitionEntry) -> str:
        if self._forks.of(owner.origin):
            return FORKED
        ends = final_heads(self._partition.federation, owner.prefix, owner.generation)
        sheds = not all(map(self.is_covered_by, ends[-1:]))
        return UNRECONCILED if sheds or self.of(owner.origin).disputed else OK

    def is_covered_by(self, end: Checkpoint) -> bool:
        """As far as sizes show, a log that ends there keeps all that this peer cosigned."""
        cosigned = self.of(end.origin).cosigned
        return not cosigned or checkpoint_of(cosigned).size <= end.size

    def contested(self, origin: str) -> tuple[bytes, bytes]:
        """The two heads of an open dispute, which a newer anchor would hide from others."""
        watch = self.of(origin)
        if not watch.disputed or self._forks.of(origin):
            return b"", b""
        return watch.seen, watch.disputed

    def check_undisputed(self, owner: PartitionEntry) -> None:
        if (state := self.state(owner)) != OK:
            raise _disputed(owner, state)

    def accept(
        self,
        owner: PartitionEntry,
        head: VerifiedHead,
        proofs: Proofs,
        along: Callable[[Transaction], None] | None = None,
    ) -> None:
        """Returns only once `head` lies on the one history that this peer has seen.

        If it is the furthest yet, `along` runs in the transaction that stores it.
        """

        def also(transaction: Transaction) -> None:
            self._sightings.see_head(head, transaction, is_proven=True)
            if along is not None:
                along(transaction)

        if head.origin not in self._watches or head.origin in self._in_doubt:
            with self._lock:
                self._stored(head.origin)
        while True:
            self.check_undisputed(owner)
            seen = self.seen(head.origin)
            if head.checkpoint in tuple(self._joined[head.origin]):
                return
            if seen:
                self._join(owner, head, seen, proofs)
                if head.size <= checkpoint_of(seen).size:
                    self._joined[head.origin].append(head.checkpoint)
                    return
            with self._lock:
                watch = self._stored(head.origin)
                # Otherwise another thread has moved on, and the head must be joined to that.
                if watch.seen == seen:
                    watch = watch._replace(seen=head.vouched_note.to_bytes())
                    self._put(head.origin, watch, also)
                    return

    def record_cosigned(self, owner: PartitionEntry, head: VerifiedHead) -> int:
        """For a head that was accepted. Puts it on disk, and gives the cosignature's time."""
        while (seconds := self._record_if_dated(owner, head)) is None:
            self._prove_first_beyond(owner, head)
        return seconds

    def _prove_first_beyond(self, owner: PartitionEntry, head: VerifiedHead) -> None:
        """An owner that cannot prove the head which would date this one is in dispute."""
        for first in self._sightings.beyond(head.origin, head.size)[:1]:
            if not first.is_first_sight or not (first.is_proven or first.note):
                raise Disputed(f"a later head of {head.origin} has been seen, at an unknown time")
            if first.is_proven:
                return
            try:
                later = self._partition.federation.check_head(first.note.encode())
            except Untrusted:
                # Its key has been retired, so it is no longer the owner's to explain.
                self._sightings.forget(head.origin, first)
            else:
                self.accept(owner, later, {})
                self._sightings.see_head(later, is_proven=True)

    def _record_if_dated(self, owner: PartitionEntry, head: VerifiedHead) -> int | None:
        with self._lock:
            self.check_undisputed(owner)
            current = self._partition.federation.entry(owner.prefix)
            if current is None or current.origin != head.origin:
                raise Disputed(f"{head.origin} has ended")
            watch = self._stored(head.origin)
            if watch.cosigned and head.size < checkpoint_of(watch.cosigned).size:
                raise Disputed(f"a later anchor of {head.origin} has been cosigned")
            seconds = self._sightings.date_for(head.origin, head.size)
            if seconds is None:
                return None
            self._put(
                head.origin,
                watch._replace(cosigned=head.vouched_note.to_bytes()),
                partial(self._sightings.forget_below, origin=head.origin, size=head.size),
            )
            return seconds

    def settle(self, owner: PartitionEntry) -> None:
        """Gives the owner of a disputed log another chance to reconcile its heads."""
        watch = self.of(owner.origin)
        if not watch.disputed or self._forks.of(owner.origin):
            return
        # A head from a key that has since been retired is no longer the owner's to explain.
        with suppress(Untrusted):
            head = self._partition.federation.check_head(watch.disputed)
            self._join(owner, head, watch.seen, {})
        with self._lock:
            if self._stored(owner.origin) == watch:
                larger = max(watch.seen, watch.disputed, key=self._size_if_vouched)
                see = partial(
                    self._sightings.see,
                    owner.origin,
                    size_of(larger),
                    Note.parse(larger),
                    is_proven=True,
                )
                self._put(owner.origin, watch._replace(seen=larger, disputed=b""), see)

    def root_at(self, owner: PartitionEntry, size: int, head: Checkpoint) -> rpc.ConsistencyProof:
        """What the tree under `head` held at a smaller size, as its owner proves it."""
        request = rpc.ProveRequest(origin=head.origin, old_sizes=[size], new_size=head.size)

        def ask(server: PartitionEntry) -> rpc.ConsistencyProof:
            for proof in self._contacts.call(server, request, rpc.ProveResponse).proofs[:1]:
                verify_extends(size, head.size, proof.old_root, head.root, list(proof.hashes))
                return proof
            raise BadProof(f"{server.name} gave no proof")

        return self._contacts.first_sound(owner, ask)

    def _size_if_vouched(self, note: bytes) -> int:
        if note != self.seen(checkpoint_of(note).origin):
            try:
                self._partition.federation.check_head(note)
            except Untrusted:
                return -1
        return checkpoint_of(note).size

    def _join(self, owner: PartitionEntry, head: VerifiedHead, seen: bytes, proofs: Proofs) -> None:
        note = head.vouched_note.to_bytes()
        smaller, larger = sorted((seen, note), key=lambda one: checkpoint_of(one).size)
        old, new = checkpoint_of(smaller), checkpoint_of(larger)
        given = () if old.size in (0, new.size) else proofs.get((old.size, new.size))
        if given is not None and extends(old, new, given):
            return
        try:
            if old.size == new.size:
                self._forks.add(fork_proof(smaller, larger))
            elif (proof := self.root_at(owner, old.size, new)).old_root == old.root:
                return
            else:
                self._forks.add(fork_proof(smaller, larger, proof.old_root, proof.hashes))
        except FednodeError as error:
            # Silence or a failing disk proves nothing. An answer that is no proof is a refusal.
            if error.retryable or isinstance(error, UnpinnedCertificate | Closed | StorageFailure):
                raise
        with self._lock:
            watch = self._stored(head.origin)
            if not watch.disputed:
                _log.error("%s did not reconcile sizes %d and %d", head.origin, old.size, new.size)
                self._put(head.origin, watch._replace(disputed=note))
        # Not by the state alone: another thread may have settled an earlier dispute by now.
        raise _disputed(owner, FORKED if self._forks.of(head.origin) else UNRECONCILED)

    def _stored(self, origin: str) -> WatchedHeads:
        """With the lock held, for whoever is about to change it."""
        # Before it joined, the log may have been witnessed over HTTP, with the same key.
        if origin not in self._watches or origin in self._in_doubt:
            stored = self._partition.store.write(lambda tables: tables.heads.watches().get(origin))
            self._watches[origin] = stored or WatchedHeads()
            self._in_doubt.discard(origin)
        return self._watches[origin]

    def _put(
        self, origin: str, watch: WatchedHeads, also: Callable[[Transaction], None] = lambda _: None
    ) -> None:
        def save(transaction: Transaction) -> None:
            transaction.heads.put_watch(origin, watch)
            also(transaction)

        if watch != self.of(origin):
            try:
                self._partition.store.write(save)
                self._watches[origin] = watch
            except BaseException:
                self._in_doubt.add(origin)
                raise


def _disputed(owner: PartitionEntry, state: str) -> Disputed:
    return Disputed(f"{owner.prefix} is {state}: it has signed heads that do not agree")


@lru_cache(maxsize=256)
def checkpoint_of(note: bytes) -> Checkpoint:
    """For a note that was verified before it was stored."""
    return Checkpoint.parse(Note.parse(note).text)


def size_of(note: bytes) -> int:
    return checkpoint_of(note).size if note else 0


def extends(old: Checkpoint, new: Checkpoint, proof: Sequence[bytes]) -> bool:
    try:
        verify_extends(old.size, new.size, old.root, new.root, proof)
    except BadProof:
        return False
    return True
