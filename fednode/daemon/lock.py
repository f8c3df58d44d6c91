"""One process owns a peer's directory. The system frees the lock however that process ends."""

from __future__ import annotations

import fcntl
import os
import time
from pathlib import Path

from fednode.errors import DirectoryBusy, StorageFailure

SERVING = "fednode serve"
COMMAND = "a fednode command"
EMBEDDED = "fednode.open"

_POLL_SECONDS = 0.02
_COMMAND_PATIENCE = 10.0


class BeingServed(DirectoryBusy):
    remedy = "Reach that peer with `fednode.connect`, or stop it first."


class DirectoryLock:
    def __init__(self, directory: Path, purpose: str) -> None:
        try:
            self._descriptor = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise StorageFailure(
                f"cannot lock {directory}: {error.strerror}",
                remedy="Run as the user that owns the directory, or use a token.",
            ) from error
        try:
            self._acquire(directory)
            os.pwrite(self._descriptor, f"{os.getpid()} {purpose}".ljust(64).encode(), 0)
        except BaseException:
            os.close(self._descriptor)
            raise

    def release(self) -> None:
        os.ftruncate(self._descriptor, 0)
        os.close(self._descriptor)

    def _acquire(self, directory: Path) -> None:
        """Waits for a command, which soon ends, but not for a holder that stays."""
        deadline = time.monotonic() + _COMMAND_PATIENCE
        while True:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                text = os.pread(self._descriptor, 64, 0).decode(errors="replace")
                pid, _, purpose = text.strip().partition(" ")
                if purpose in (SERVING, EMBEDDED) or time.monotonic() > deadline:
                    busy = BeingServed if purpose == SERVING else DirectoryBusy
                    raise busy(f"process {pid} ({purpose}) holds {directory}") from None
                time.sleep(_POLL_SECONDS)
            else:
                return
