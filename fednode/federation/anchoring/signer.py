"""Signing this partition's heads.

Invariant: every head that we sign extends all our earlier heads. So only what is durable is
signed. And since a copied directory may not know that it is a copy, nothing is signed after an
open until enough witnesses have said what they last saw that one of them is in every quorum.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fednode.errors import Frozen, InvalidInput, NotFound, WitnessesAbsent
from fednode.federation.background_errors import LAST_SEEN
from fednode.federation.environment import World
from fednode.federation.peer_calls import Contacts
from fednode.partition.partition import Partition
from fednode.store.transaction import Transaction
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.frontier import Frontier
from fednode.tlog.merkle import EMPTY_ROOT, range_root
from fednode.tlog.note import Note
from fednode.tlog.proving import consistency_proof
from fednode.tlog.signing import sign_note
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc

MAX_PROOFS_ASKED = 1000

_REMEMBERED_HEADS = 256
_log = logging.getLogger(__name__)


class OwnHead(NamedTuple):
    size: int
    note: bytes


class HeadSigner:
    def __init__(self, partition: Partition, contacts: Contacts, world: World) -> None:
        self._partition = partition
        self._store = partition.store
        self._contacts = contacts
        self._world = world
        # The calls that ask the witnesses which are not peers.
        self.ask_outside: Callable[[], list[Callable[[], None]]] = list
        # Is told of each head of ours that this log does not contain.
        self.on_stranger: Callable[[VerifiedHead], None] = lambda _: None
        # Is told of each new head before anyone else is.
        self.on_signed: Callable[[OwnHead], None] = lambda _: None
        # With one thread for all peers, a call can arrive inside the wait for the witnesses.
        self._first_call = threading.RLock()
        self._last: tuple[PartitionEntry, OwnHead] | None = None
        self.start_log()
        partition.hold.check_current = self.check_current

    def start_log(self) -> None:
        """At an open, and again when a new generation begins."""
        # By witness, the size that it last said it had seen.
        self.seen_by: dict[str, int] = {}
        self._cleared_for: PartitionEntry | None = None
        self._signed: dict[bytes, int] = {}
        self._has_waited = False
        with self._store.reading() as tables:
            self.frozen = tables.meta.get(self._frozen_key) or ""
        # The first release froze with no hold.
        if self.frozen and not self._partition.hold.because:
            self._store.write(self._record_freeze)

    @property
    def _frozen_key(self) -> str:
        return f"frozen {self._partition.entry.origin}"

    def check_not_frozen(self) -> None:
        if self.frozen:
            raise Frozen(f"{self._partition.prefix} is frozen: {self.frozen}")

    def await_witnesses(self) -> None:
        """The first calls after an open wait, once, for the witnesses that are in reach."""
        if not self._has_waited:
            with self._first_call:
                if not (self._has_waited or self.frozen or self.is_cleared()):
                    self.ask_witnesses()
                self._has_waited = True

    def check_current(self) -> None:
        """A restart goes on with no witness. A directory that is known to be a copy does not."""
        if self._partition.hold.is_copy:
            self.require_clearance("is a copied or moved directory, so it serves nothing")
        self.await_witnesses()
        self.check_not_frozen()

    def check_may_commit(self) -> None:
        """A token has passed `check_current`. Whoever holds the directory needs no witness."""
        self.await_witnesses()
        self.check_not_frozen()
        self._partition.hold.record()

    def head(self) -> OwnHead:
        self.require_clearance()
        return self.sign(self._store.durable)

    def sign(self, log: Frontier) -> OwnHead:
        """`log` must be durable."""
        self.require_clearance()
        entry, last = self._partition.entry, self._last
        if last is not None and last[0] is entry and last[1].size == log.size:
            return last[1]
        self._store.confirm_writer()
        note = self._signed_note(Checkpoint(entry.origin, log.size, log.root()))
        head = OwnHead(log.size, note.to_bytes())
        self.on_signed(head)
        if len(self._signed) >= _REMEMBERED_HEADS:
            self._signed = {}
        self._signed[head.note] = head.size
        self._last = (entry, head)
        return head

    def _signed_note(self, head: Checkpoint) -> Note:
        return sign_note(Note(head.text), self._world.keys.log_signer(self._partition.entry))

    def is_cleared(self) -> bool:
        entry = self._partition.entry
        heard = sum(witness in self.seen_by for witness in entry.witnesses)
        needed = len(entry.witnesses) - entry.quorum + 1 if entry.witnesses else 0
        return heard >= needed or self._cleared_for is entry

    def require_clearance(self, waits: str = "signs nothing") -> None:
        if not self.frozen and not self.is_cleared():
            self.ask_witnesses()
        self.check_not_frozen()
        if not self.is_cleared():
            entry = self._partition.entry
            silent = ", ".join(name for name in entry.witnesses if name not in self.seen_by)
            raise WitnessesAbsent(
                f"{entry.prefix} {waits} until its witnesses have said what they last "
                f"saw, and it has not heard from {silent}"
            )

    def override(self) -> None:
        """An operator vouches that this is the newest copy. Witnesses in reach are still heard."""
        if not self.is_cleared():
            self.ask_witnesses()
        self._cleared_for = self._partition.entry
        self._partition.hold.trust_copy()

    def ask_witnesses(self, *, patient: bool = False) -> None:
        partition = self._partition
        request = rpc.LastSeenRequest(origin=partition.entry.origin)

        def ask(witness: PartitionEntry, server: PartitionEntry) -> None:
            reply = self._contacts.call(server, request, rpc.LastSeenResponse)
            self.hear(server.name, reply.seen)
            sizes = [self.seen_by[one.name] for one in witness.servers if one.name in self.seen_by]
            if witness.replicas and len(sizes) >= witness.witness_key.needed:
                self._note_seen(witness.prefix, max(sizes))

        attempt = partial(self._contacts.troubles.attempt, LAST_SEEN)
        tasks: list[Callable[[], None]] = [
            partial(attempt, server.name, partial(ask, witness, server))
            for witness in self.witnesses()
            if witness.prefix not in self.seen_by
            for server in witness.servers
            if not patient or self._contacts.is_due(server.name)
        ]
        outside = [] if patient and self.is_cleared() else self.ask_outside()
        self._world.fan_out(tasks + outside, lambda: bool(self.frozen) or self.is_cleared())

    def witnesses(self) -> list[PartitionEntry]:
        entries = map(self._partition.federation.entry, self._partition.entry.witnesses)
        return [entry for entry in entries if entry is not None]

    def hear(self, peer: str, note: bytes) -> int:
        """Takes a peer's word on the last head of ours that it saw, and returns that size."""
        size = self._signed.get(note, 0)
        if note and not size:
            claimed = Checkpoint.parse(Note.parse(note).text)
            if claimed.origin != self._partition.entry.origin:
                raise InvalidInput(f"{peer} gave a head of {claimed.origin!r:.300} as one of ours")
            # A head that the log holds needs no signature: its key may have been retired since.
            if not self.holds(claimed):
                self.check_held(self._partition.federation.check_head(note))
            size = claimed.size
        self._note_seen(peer, size)
        return size

    def _note_seen(self, peer: str, size: int) -> None:
        self.seen_by[peer] = size
        if self._partition.hold.is_copy and self.is_cleared():
            self._partition.hold.trust_copy()

    def holds(self, head: Checkpoint) -> bool:
        return head.size <= self._store.size and self.root_at(head.size) == head.root

    def check_held(self, head: VerifiedHead) -> None:
        """A head that our key signed, and that our log does not hold, comes from another copy."""
        if self.holds(head.checkpoint):
            return
        self.freeze(
            f"its key signed a head of size {head.size} (root {head.root.hex()[:16]}) that "
            f"is not part of this log, of size {self._store.size}"
        )
        self.on_stranger(head)
        self.check_not_frozen()

    def freeze(self, reason: str) -> None:
        if not self.frozen:
            self.frozen = reason
            _log.error("%s is frozen: %s", self._partition.prefix, reason)
            self._store.write(self._record_freeze)

    def _record_freeze(self, transaction: Transaction) -> None:
        transaction.meta.set(self._frozen_key, self.frozen)
        self._partition.hold.begin(transaction, f"it froze, since {self.frozen}")

    def prove(self, old_sizes: Sequence[int], new_size: int) -> list[rpc.ConsistencyProof]:
        if len(old_sizes) > MAX_PROOFS_ASKED:
            raise InvalidInput(f"one request asks for at most {MAX_PROOFS_ASKED:,} proofs")
        if not max(old_sizes, default=0) <= new_size <= self._store.size:
            raise NotFound(f"the log of {self._partition.prefix} has no such sizes")
        with self._store.reading() as tables:
            read = tables.tree.reader()
            return [
                rpc.ConsistencyProof(
                    hashes=consistency_proof(old, new_size, read),
                    old_root=range_root(0, old, read) if old else EMPTY_ROOT,
                )
                for old in old_sizes
            ]

    def root_at(self, size: int) -> bytes:
        with self._store.reading() as tables:
            return Frontier.read(size, tables.tree.reader()).root()
