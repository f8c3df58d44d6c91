"""Witnessing logs outside the federation, by the C2SP witness protocol.

Invariant: the checkpoints cosigned for one origin never shrink and lie on one history. The last is
on disk before its cosignature leaves. It is kept where the watcher keeps a member's, so a log that
joins the federation is held to what it showed as a guest.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from fednode.errors import InvalidInput
from fednode.federation.member import Member
from fednode.federation.watcher import checkpoint_of
from fednode.graph.times import SECOND
from fednode.store.heads import Watch
from fednode.store.tables import Tables, Transaction
from fednode.tlog.checkpoint import cosign
from fednode.tlog.note import VerifierKey
from fednode.tlog.witness_protocol import Refusal, Submission, origin_hash, read_request

_log = logging.getLogger(__name__)


class GuestLogs:
    def __init__(self, member: Member, logs: Mapping[str, Sequence[VerifierKey]]) -> None:
        self._member = member
        self._store = member.partition.store
        self._logs = logs
        self._origins = {origin_hash(origin): origin for origin in logs}
        self._reported: set[str] = set()
        for origin in logs:
            if self._is_federated(origin):
                raise InvalidInput(
                    f"{origin} is a log of this peer's own federation",
                    remedy="Take it out of [witness]. The manifest says who witnesses it.",
                )

    def add_checkpoint(self, body: bytes) -> bytes:
        """Returns the cosignature line, or raises a Refusal."""
        member = self._member
        guests = {one: keys for one, keys in self._logs.items() if not self._is_federated(one)}
        submission = read_request(body, guests)
        origin = submission.checkpoint.origin
        # A restored copy has lost its memory as a witness too, so it first hears its own.
        member.signer.check_may_commit()
        # Most refusals are found here, where they hold up no commit.
        with self._store.reading() as tables:
            self._check_follows(submission, tables)
        key = member.world.keys.witness_signer(member.partition.entry)
        line = cosign(submission.note.text, key, member.world.clock() // SECOND)

        def compare_and_store(transaction: Transaction) -> None:
            self._check_still_willing(origin)
            self._check_follows(submission, transaction)
            cosigned = submission.note.with_lines([line]).to_bytes()
            transaction.heads.put_watch(origin, Watch(submission.note.to_bytes(), cosigned))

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
        self._member.signer.check_not_frozen()
        if self._is_federated(origin):
            raise Refusal(HTTPStatus.NOT_FOUND, "that log has joined this witness's federation")

    def _is_federated(self, origin: str) -> bool:
        """A log that the manifest ever listed, or another generation of a partition's."""
        federation = self._member.partition.federation
        prefix, is_log, _ = origin.rpartition("/_log/")
        return origin in federation.history.terms or bool(is_log and federation.entry(prefix))


def _last_cosigned(tables: Tables, origin: str) -> bytes:
    return tables.heads.watches().get(origin, Watch()).cosigned
