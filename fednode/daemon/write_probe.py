"""Finds out whether a commit would be stored, by a write that adds nothing to the log.

A timer runs it and a health check only reads its result, so no caller can make it work harder.
"""

from __future__ import annotations

import secrets
import shutil
import time

from fednode.daemon.peer import OpenPeer
from fednode.errors import DatabaseAway, FednodeError, Fenced, Overloaded, StorageFailure

PERIOD_SECONDS = 2.0

_STUCK_SECONDS = 10.0
_LEAST_FREE_BYTES = 4 * 2**20
# A full disk still takes a write that fits in a page it has, so only a large one shows recovery.
_PROVING_BYTES = 256 * 1024
_NAME = "write probe"
# Anyone may ask for health, so these name no path and no host.
_AILMENTS = {
    DatabaseAway.code: "its database is away",
    Fenced.code: "it is no longer its database's writer",
    Overloaded.code: "too many writes are waiting",
    StorageFailure.code: "its store takes no write",
}


class WriteProbe:
    def __init__(self, peer: OpenPeer) -> None:
        self._peer = peer
        self._store = peer.member.partition.store
        self._size = self._store.size
        self._failure = ""
        self._began: float | None = None

    def ailment(self) -> str:
        signer, hold = self._peer.member.signer, self._peer.member.partition.hold
        if signer.frozen:
            return "it is frozen"
        if hold.because:
            return "it waits for `fednode confirm`"
        if hold.is_copy and not signer.is_cleared():
            return "it is a copy, and waits for its witnesses"
        began = self._began
        if began is not None and time.monotonic() - began > _STUCK_SECONDS:
            return f"its writer has been stuck for over {_STUCK_SECONDS:g} seconds"
        return self._failure

    def hear(self, method: str, code: str) -> None:
        """A commit that fails says so before the next probe can."""
        if method == "Commit" and code != Overloaded.code:
            self._failure = _AILMENTS.get(code, self._failure)

    def run(self) -> None:
        before = self._failure
        self._began = time.monotonic()
        try:
            self._check_space()
            if before:
                self._write(secrets.token_hex(_PROVING_BYTES // 2))
            # A log that has grown is proof enough.
            if before or self._store.size == self._size:
                self._write(secrets.token_hex(8))
        except FednodeError as error:
            self._failure = _AILMENTS.get(error.code, _AILMENTS[StorageFailure.code])
            raise
        else:
            if before:
                self._failure = ""
        finally:
            self._began, self._size = None, self._store.size

    def _write(self, value: str) -> None:
        self._store.write(lambda tables: tables.meta.set(_NAME, value))

    def _check_space(self) -> None:
        if self._store.is_shared:
            return
        path = self._peer.directory.path
        try:
            free = shutil.disk_usage(path).free
        except OSError as error:
            raise StorageFailure(f"{path}: {error.strerror}") from None
        if free < _LEAST_FREE_BYTES:
            raise StorageFailure(f"the disk of {path} has under {_LEAST_FREE_BYTES >> 20} MiB free")
