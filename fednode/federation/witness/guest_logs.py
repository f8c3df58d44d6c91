"""Witnessing logs outside the federation, by the C2SP witness protocol.

Invariant: the checkpoints cosigned for one origin never shrink and lie on one history. The last is
on disk before its cosignature leaves. It is kept where the watcher keeps a member's, so a log that
joins the federation is held to what it showed as a guest.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from itertools import chain

from fednode.errors import InvalidInput
from fednode.federation.coordinator import Coordinator
from fednode.federation.witness.first_seen import ENDED
from fednode.federation.witness.watcher import checkpoint_of, size_of
from fednode.store.tables.log import WatchedHeads
from fednode.store.transaction import Tables, Transaction
from fednode.tlog.keys import VerifierKey
from fednode.tlog.signing import cosign
from fednode.tlog.witness_protocol import Refusal, Submission, origin_hash, read_request

_GENERATION = re.compile(r"(.+)/_log/([0-9]{1,18})")

_log = logging.getLogger(__name__)


class GuestLogs:
    def __init__(self, coordinator: Coordinator, logs: Mapping[str, Sequence[VerifierKey]]) -> None:
        self._coordinator = coordinator
        self._store = coordinator.partition.store
        self._logs = logs
        self._origins = {origin_hash(origin): origin for origin in logs}
        self._reported: set[str] = set()
        for origin in logs:
            if self._is_federated(origin):
                raise InvalidInput(
                    f"{origin} is a log of this peer's own federation",
                    remedy="Take it out of [witness]. The manifest says who witnesses it.",
                )
        self._align_sightings()

    def add_checkpoint(self, body: bytes) -> bytes:
        """Returns the cosignature line, or raises a Refusal."""
        coordinator = self._coordinator
        guests = {one: keys for one, keys in self._logs.items() if not self._is_federated(one)}
        submission = read_request(body, guests)
        origin, size = submission.checkpoint.origin, submission.checkpoint.size
        # A restored copy has lost its memory as a witness too, so it first hears its own.
        coordinator.partition.hold.check_may_serve()
        for earlier in guests:
            if _succeeds(origin, earlier):
                coordinator.sightings.see(earlier, ENDED, submission.note)
        # Most refusals are found here, where they hold up no commit.
        try:
            with self._store.reading() as tables:
                self._check_follows(submission, tables)
                is_known = size == size_of(_last_cosigned(tables, origin))
        except Refusal:
            # Whatever is wrong with the proof, the log has signed this size.
            coordinator.sightings.see(origin, size, submission.note)
            raise
        # A guest cannot be asked for a proof, so only a tree that was here first is backdated.
        seconds = coordinator.sightings.date_for(origin, size, is_known=is_known)
        if seconds is None:
            raise self._overtaken(origin, size)
        key = coordinator.world.keys.witness_signer(coordinator.partition.entry)
        line = cosign(submission.note.text, key, seconds)

        def compare_and_store(transaction: Transaction) -> None:
            self._check_still_willing(origin)
            self._check_follows(submission, transaction)
            cosigned = submission.note.with_lines([line]).to_bytes()
            transaction.heads.put_watch(origin, WatchedHeads(submission.note.to_bytes(), cosigned))
            coordinator.sightings.see(origin, size, submission.note, transaction, is_proven=True)
            coordinator.sightings.forget_below(transaction, origin, size)

        self._store.write(compare_and_store)
        # A manifest or a freeze may have arrived during the sync.
        self._check_still_willing(origin)
        return line.to_bytes()

    def checkpoint(self, digest: str) -> bytes:
        """The last that was cosigned, for monitors."""
        origin = self._origins.get(digest)
        if origin is not None and not self._is_federated(origin):
            with self._store.reading() as tables:
                if note := _last_cosigned(tables, origin):
                    return note
        raise Refusal(HTTPStatus.NOT_FOUND, "this witness has no checkpoint of that log")

    def _overtaken(self, origin: str, size: int) -> Refusal:
        """It shows the later head. If a relay brought that, the owner can submit its proof."""
        reason = "this witness has seen a later head"
        later = self._coordinator.sightings.beyond(origin, size)
        if note := max(later, key=lambda one: one.size).note if later else "":
            reason += "\n\n" + note.removesuffix("\n")
        return Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, reason)

    def _align_sightings(self) -> None:
        with self._store.reading() as tables:
            watches = tables.heads.watches()
        for origin, own in self._logs.items():
            has_ended = any(_succeeds(other, origin) for other in watches)
            size = ENDED if has_ended else size_of(watches.get(origin, WatchedHeads()).seen)
            later = (keys for other, keys in self._logs.items() if _succeeds(other, origin))
            self._coordinator.sightings.align(origin, size, chain(own, *later))

    def _check_follows(self, submission: Submission, tables: Tables) -> None:
        origin = submission.checkpoint.origin
        last = _last_cosigned(tables, origin)
        try:
            submission.check_follows(checkpoint_of(last) if last else None)
        except Refusal as refusal:
            # Anyone can replay a checkpoint with a bad proof, so this is said once for each log.
            if refusal.status != HTTPStatus.CONFLICT and origin not in self._reported:
                self._reported.add(origin)
                _log.warning("refused %r: %s", submission.note.to_bytes(), refusal)
            raise

    def _check_still_willing(self, origin: str) -> None:
        self._coordinator.signer.check_not_frozen()
        if self._is_federated(origin):
            raise Refusal(HTTPStatus.NOT_FOUND, "that log has joined this witness's federation")

    def _is_federated(self, origin: str) -> bool:
        """A log that the manifest ever listed, or another generation of a partition's."""
        federation = self._coordinator.partition.federation
        prefix, is_log, _ = origin.rpartition("/_log/")
        return origin in federation.history.terms or bool(is_log and federation.entry(prefix))


def _succeeds(origin: str, other: str) -> bool:
    """It is a later generation of the same partition's log."""
    new, old = _GENERATION.fullmatch(origin), _GENERATION.fullmatch(other)
    return bool(new and old and new[1] == old[1] and int(new[2]) > int(old[2]))


def _last_cosigned(tables: Tables, origin: str) -> bytes:
    return tables.heads.watches().get(origin, WatchedHeads()).cosigned
