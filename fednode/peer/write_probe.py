"""Finds out whether a commit would be stored, by a write that adds nothing to the log.

A timer runs it and a health check only reads its result, so no caller can make it work harder.
"""

from __future__ import annotations

import secrets
import shutil
import time
from pathlib import Path

from fednode.errors import DatabaseAway, FednodeError, Fenced, StorageFailure
from fednode.peer.open import OpenPeer
from fednode.peer.storage import database_of

PERIOD_SECONDS = 2.0

_STUCK_SECONDS = 10.0
_LEAST_FREE_BYTES = 4 * 2**20
# A full disk still takes a write that fits in a page it has, so only a large one shows recovery.
_PROVING_BYTES = 256 * 1024
# An idle peer leaves its disk alone, but a replica that is away shows only in a synced write.
_PROBES_A_SYNC = 30
# Anyone may ask for health, so these name no path and no host.
_AILMENTS = {
    DatabaseAway.code: "its database is away",
    Fenced.code: "it is no longer its database's writer",
    StorageFailure.code: "its store takes no write",
}


class WriteProbe:
    def __init__(self, peer: OpenPeer) -> None:
        self._peer = peer
        self._store = peer.coordinator.partition.store
        self._size = self._store.size
        self._folder = (
            None if self._store.is_shared else Path(database_of(peer.directory).name).parent
        )
        self._idle_probes = 0
        self._failure = ""
        self._began: float | None = None

    def ailment(self) -> str:
        signer, hold = self._peer.coordinator.signer, self._peer.coordinator.partition.hold
        if signer.frozen:
            return "it is frozen"
        if hold.because:
            return "it waits for `fednode confirm`"
        if hold.is_copy and not signer.is_cleared():
            return "it is a copy, and waits for its witnesses"
        began = self._began
        if began is not None and time.monotonic() - began > _STUCK_SECONDS:
            return f"its writer has been stuck for over {_STUCK_SECONDS:g} seconds"
        if hold.is_without_policy and not self._failure:
            return "it refuses every step until `fednode policy set FILE`"
        return self._failure

    def hear(self, method: str, code: str) -> None:
        """A commit that fails says so before the next probe can."""
        if method == "Commit":
            self._failure = _AILMENTS.get(code, self._failure)

    def run(self) -> None:
        before = self._failure
        self._began = time.monotonic()
        try:
            self._check_space()
            if before:
                self._store.probe(secrets.token_hex(_PROVING_BYTES // 2), synced=True)
            # A log that has grown is proof enough.
            self._idle_probes = self._idle_probes + 1 if self._store.size == self._size else 0
            if before or self._idle_probes:
                synced = bool(before) or not self._idle_probes % _PROBES_A_SYNC
                self._store.probe(secrets.token_hex(8), synced=synced)
            # A write that seemed to fail may have been stored.
            self._peer.coordinator.partition.hold.review_policy()
        except FednodeError as error:
            self._failure = _AILMENTS.get(error.code, _AILMENTS[StorageFailure.code])
            raise
        else:
            if before:
                self._failure = ""
        finally:
            self._began, self._size = None, self._store.size

    def _check_space(self) -> None:
        if (path := self._folder) is None:
            return
        try:
            free = shutil.disk_usage(path).free
        except OSError as error:
            raise StorageFailure(f"{path}: {error.strerror}") from None
        if free < _LEAST_FREE_BYTES:
            raise StorageFailure(f"the disk of {path} has under {_LEAST_FREE_BYTES >> 20} MiB free")
