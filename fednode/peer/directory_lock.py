"""One process owns a peer's directory. The system frees the lock however that process ends."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from fednode.errors import DirectoryBusy, Inherited, StorageFailure
from fednode.file_writing import lock_file, unlock_file
from fednode.processes import in_children

SERVING = "fednode serve"
COMMAND = "a fednode command"
EMBEDDED = "fednode.open"

_POLL_SECONDS = 0.02
_COMMAND_PATIENCE = 10.0
# The lock files that an ancestor held when it forked this process, by device and inode.
_INHERITED: set[tuple[int, int]] = set()


class BeingServed(DirectoryBusy):
    remedy = "Reach that peer with `fednode.connect`, or stop it first."


class DirectoryLock:
    def __init__(self, directory: Path, purpose: str) -> None:
        self._path = directory / "lock"
        try:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise StorageFailure(
                f"cannot lock {directory}: {error.strerror}",
                remedy="Run as the user that owns the directory, or use a token.",
            ) from error
        try:
            status = os.fstat(self._descriptor)
            self._file = status.st_dev, status.st_ino
            if self._file in _INHERITED:
                # SQLite would take the locks in its copied memory for this process's own.
                raise Inherited(f"{directory} was open in the process that forked this one")
            self._acquire(directory)
            os.pwrite(self._descriptor, f"{os.getpid()} {purpose}".ljust(64).encode(), 0)
        except BaseException:
            os.close(self._descriptor)
            raise
        self._is_held = True
        in_children(self, DirectoryLock._disown)

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            os.ftruncate(self._descriptor, 0)
            # Closing would not do while a child that was just forked has a copy.
            unlock_file(self._descriptor)
            os.close(self._descriptor)

    def _disown(self) -> None:
        """The lock must end with the parent."""
        if self._is_held:
            self._is_held = False
            _INHERITED.add(self._file)
            with suppress(OSError):
                # Keeps the inode's number from any other directory's lock.
                os.open(self._path, os.O_RDONLY)
            os.close(self._descriptor)

    def _acquire(self, directory: Path) -> None:
        """Waits for a command, which soon ends, but not for a holder that stays."""
        deadline = time.monotonic() + _COMMAND_PATIENCE
        while True:
            try:
                lock_file(self._descriptor, wait=False)
            except BlockingIOError:
                text = os.pread(self._descriptor, 64, 0).decode(errors="replace")
                pid, _, purpose = text.strip().partition(" ")
                if purpose in (SERVING, EMBEDDED) or time.monotonic() > deadline:
                    busy = BeingServed if purpose == SERVING else DirectoryBusy
                    raise busy(f"process {pid} ({purpose}) holds {directory}") from None
                time.sleep(_POLL_SECONDS)
            else:
                return
