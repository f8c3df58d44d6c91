"""Encrypting a directory's keys, changing their passphrase, and decrypting them.

Invariant: every key is opened before any is written, and each file is replaced whole. After a
crash each is in its old form or its new one, and the same call finishes the work.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from fednode.daemon.directory import KEYS, PRIVATE_KEYS, PeerDirectory
from fednode.daemon.key_files import (
    KeyFile,
    Seal,
    ask_new_passphrase,
    given_passphrase,
    passphrase_for,
    stored_form,
)
from fednode.daemon.lock import COMMAND, DirectoryLock
from fednode.errors import BadFile, DirectoryBusy
from fednode.files import sync_directory, write_file

# What `write_file` leaves behind when it is killed.
_SCRATCH = re.compile(r"\.(.+)\.[0-9a-f]{16}")


def encrypt_keys(directory: PeerDirectory, new: str | None = None) -> list[str]:
    """With no `new`, uses the environment's passphrase or asks. Returns the files' names."""
    with _alone(directory) as files:
        given = given_passphrase()

        @cache
        def old() -> str:
            return given or passphrase_for(directory.path / KEYS)

        @cache
        def wanted() -> str:
            return new or given or ask_new_passphrase()

        def passphrases() -> Iterator[str]:
            # An interrupted call has left some files under the new one, and there may be no old.
            if new:
                yield new
            yield old()
            if not new and wanted() != old():
                yield wanted()

        keys = {file: file.unlock(passphrases)[0] for file in files}
        return _rewrite(directory, keys, Seal.new(wanted()))


def decrypt_keys(directory: PeerDirectory) -> list[str]:
    with _alone(directory) as files:
        return _rewrite(directory, {file: file.key() for file in files if file.is_encrypted}, None)


@contextmanager
def _alone(directory: PeerDirectory) -> Iterator[list[KeyFile]]:
    try:
        lock = DirectoryLock(directory.path, COMMAND)
    except DirectoryBusy as busy:
        raise DirectoryBusy(
            str(busy), remedy="Stop the peer first: it could not open its keys afterwards."
        ) from None
    try:
        with directory.locked():
            yield directory.key_files()
    finally:
        lock.release()


def _rewrite(directory: PeerDirectory, keys: dict[KeyFile, bytes], seal: Seal | None) -> list[str]:
    _remove_scratch_copies(directory)
    for file, key in keys.items():
        write_file(file.path, stored_form(key, seal) + file.certificate, private=True)
    return sorted(file.path.name for file in keys)


def _remove_scratch_copies(directory: PeerDirectory) -> None:
    """One may hold a key in the clear, or under a passphrase that is being retired."""
    folder = directory.path / KEYS
    try:
        for path in folder.iterdir():
            if (match := _SCRATCH.fullmatch(path.name)) and f"{KEYS}/{match[1]}" in PRIVATE_KEYS:
                path.unlink()
        sync_directory(folder)
    except OSError as error:
        raise BadFile(f"cannot tidy {folder}: {error.strerror}") from error
