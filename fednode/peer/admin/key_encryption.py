"""Encrypting a peer's or an evaluator's keys, changing their passphrase, and decrypting them.

Invariant: every key is opened before any is written, and each file is replaced whole. After a
crash each is in its old form or its new one, and the same call finishes the work.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fednode.errors import BadFile, DirectoryBusy
from fednode.file_writing import sync_directory, write_file
from fednode.files import CONFIG
from fednode.peer.config import OTLP_KEY
from fednode.peer.directory import KEYS, PRIVATE_KEYS, PeerDirectory
from fednode.peer.directory_lock import COMMAND, DirectoryLock
from fednode.peer.keys import (
    EVALUATOR_KEY,
    KeyFile,
    Seal,
    ask_new_passphrase,
    given_passphrase,
    passphrase_for,
    stored_form,
)

# What `write_file` leaves behind when it is killed.
_SCRATCH = re.compile(r"\.(.+)\.[0-9a-f]{16}")


@dataclass(frozen=True)
class EvaluatorDirectory:
    path: Path


KeyOwner = PeerDirectory | EvaluatorDirectory


def key_owner(path: Path) -> KeyOwner:
    if os.path.lexists(path / EVALUATOR_KEY) and not os.path.lexists(path / CONFIG):
        return EvaluatorDirectory(path.absolute())
    return PeerDirectory.load(path)


def encrypt_keys(directory: KeyOwner, new: str | None = None) -> list[str]:
    """With no `new`, uses the environment's passphrase or asks. Returns the files' names."""
    with _alone(directory) as files:
        given = given_passphrase()

        @cache
        def old() -> str:
            return given or passphrase_for(_folder(directory))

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


def decrypt_keys(directory: KeyOwner) -> list[str]:
    with _alone(directory) as files:
        return _rewrite(directory, {file: file.key() for file in files if file.is_encrypted}, None)


def _folder(directory: KeyOwner) -> Path:
    return directory.path / KEYS if isinstance(directory, PeerDirectory) else directory.path


def _paths(directory: KeyOwner) -> list[Path]:
    names = (*PRIVATE_KEYS, OTLP_KEY) if isinstance(directory, PeerDirectory) else (EVALUATOR_KEY,)
    return [directory.path / name for name in dict.fromkeys(names)]


@contextmanager
def _alone(directory: KeyOwner) -> Iterator[list[KeyFile]]:
    is_peer = isinstance(directory, PeerDirectory)
    try:
        lock = DirectoryLock(directory.path, COMMAND)
    except DirectoryBusy as busy:
        remedy = "Stop the peer first: it could not open its keys afterwards."
        raise DirectoryBusy(
            str(busy), remedy=remedy if is_peer else "Stop the evaluator first."
        ) from None
    try:
        with directory.locked() if isinstance(directory, PeerDirectory) else nullcontext():
            # One may be lost, not staged, or kept on another machine.
            yield [KeyFile.read(path) for path in _paths(directory) if path.exists()]
    finally:
        lock.release()


def _rewrite(directory: KeyOwner, keys: dict[KeyFile, bytes], seal: Seal | None) -> list[str]:
    _remove_scratch_copies(directory)
    for file, key in keys.items():
        write_file(file.path, stored_form(key, seal) + file.certificate, private=True)
    return sorted(file.path.name for file in keys)


def _remove_scratch_copies(directory: KeyOwner) -> None:
    """One may hold a key in the clear, or under a passphrase that is being retired."""
    folder, keys = _folder(directory), _paths(directory)
    try:
        for path in folder.iterdir():
            if (match := _SCRATCH.fullmatch(path.name)) and folder / match[1] in keys:
                path.unlink()
        sync_directory(folder)
    except OSError as error:
        raise BadFile(f"cannot tidy {folder}: {error.strerror}") from error
