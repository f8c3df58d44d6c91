"""Heads with a quorum of the replicas' keys.

Invariant: a replica signs only a size that it has carried out itself. No copy of one replica can
fork the log, so none waits for witnesses, and none is frozen for being behind.
"""

from __future__ import annotations

import logging
from functools import partial

from fednode.errors import Damaged, ReplicasAway
from fednode.federation.anchoring.signer import HeadSigner
from fednode.federation.environment import World
from fednode.federation.peer_calls import Contacts
from fednode.partition.partition import Partition
from fednode.replication.execution.store import ReplicaStore
from fednode.replication.own_requests import OwnRequests
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note, SignatureLine
from fednode.tlog.signing import sign_note
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import replica_pb2 as wire

_SIGN_SECONDS = 6.0
_log = logging.getLogger(__name__)


class QuorumSigner(HeadSigner):
    def __init__(
        self,
        partition: Partition,
        contacts: Contacts,
        world: World,
        store: ReplicaStore,
        own: OwnRequests,
    ) -> None:
        self._replica_store, self._own = store, own
        # Why this replica's log is not the partition's, once a quorum's head has shown that.
        self.divergence = ""
        super().__init__(partition, contacts, world)

    def sign_own(self, size: int) -> Note:
        self.check_not_frozen()
        self._reach(size)
        head = Checkpoint(self._partition.entry.origin, size, self.root_at(size))
        return sign_note(Note(head.text), self._own.key)

    def _signed_note(self, head: Checkpoint) -> Note:
        siblings, entry = self._own.siblings, self._partition.entry
        lines: list[SignatureLine] = []

        def take(note: Note, server: PartitionEntry) -> None:
            if note.text == head.text and note.signed_by(server.log_key):
                lines.extend(note.lines_of(server.log_key))

        def ask(other: PartitionEntry) -> None:
            request = wire.SignHeadRequest(size=head.size)
            given = siblings.call(other, request, wire.SignHeadResponse, _SIGN_SECONDS)
            take(Note.parse(given.note), other)

        own = self.sign_own(head.size)
        for server in entry.servers:
            take(own, server)
        siblings.with_each(ask, lambda: len(lines) >= entry.log_key.needed)
        if len(lines) < entry.log_key.needed:
            raise ReplicasAway(f"only {len(lines)} replicas of {entry.prefix} signed its head")
        return Note(head.text).with_lines(lines[:])

    def is_cleared(self) -> bool:
        return True

    @property
    def frozen(self) -> str:
        """Never in a block, since each replica hears of a fork at its own time."""
        return "" if self._replica_store.is_agreed else self._frozen

    @frozen.setter
    def frozen(self, reason: str) -> None:
        self._frozen = reason

    def check_held(self, head: VerifiedHead) -> None:
        self._reach(head.size)
        if not self.holds(head.checkpoint):
            self.divergence = f"a quorum signed another log of {head.size:,} entries"
            raise Damaged(f"this replica must be rebuilt: {self.divergence}")

    def freeze(self, reason: str) -> None:
        """The fork's proof is stored, and freezes it again at each start."""
        if not self.frozen:
            self.frozen = reason
            _log.error("%s is frozen: %s", self._partition.prefix, reason)

    def _reach(self, size: int) -> None:
        self._own.wait_for(f"{size:,} entries", partial(self._has, size))

    def _has(self, size: int) -> bool:
        return self._store.size >= size
