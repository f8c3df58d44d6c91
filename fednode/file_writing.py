"""Writing and locking files, so that a crash leaves none half made."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fednode.errors import BadFile, InvalidInput
from fednode.files import StrPath


@contextmanager
def replacing(path: StrPath, *, private: bool = False) -> Iterator[BinaryIO]:
    """Write beside `path` and rename on success, so a failure leaves the old file whole."""
    target = Path(path)
    scratch = None
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            # A device or a pipe, such as /dev/stdout, must not be renamed over.
            with target.open("wb") as device:
                yield device
            return
        # Replace what a link points to, never the link.
        target = Path(os.path.realpath(target))
        beside = target.parent / f".{target.name:.48}.{os.urandom(8).hex()}"
        mode = 0o600 if private else 0o644
        # Without O_BINARY, Windows would rewrite each line's end.
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        descriptor = os.open(beside, flags, mode)
        scratch = beside
        with os.fdopen(descriptor, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(descriptor)
        os.replace(scratch, target)
        sync_directory(target.parent)
    except OSError as error:
        raise BadFile(
            f"cannot write {path}: {error.strerror}",
            remedy="Check that its folder exists, is writable and has space.",
        ) from error
    finally:
        if scratch is not None:
            with suppress(FileNotFoundError):
                os.unlink(scratch)


def check_not_an_input(out: StrPath | None, *inputs: StrPath | None) -> None:
    for source in filter(None, inputs):
        if out and os.path.isfile(out) and os.path.isfile(source) and os.path.samefile(out, source):
            raise InvalidInput(
                f"the output would replace {source}", remedy="Give --out another file."
            )


def write_file(path: StrPath, data: bytes, *, private: bool = False) -> None:
    with replacing(path, private=private) as stream:
        stream.write(data)


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """With its parents, and so that a crash loses none of them."""
    if not folder.is_dir():
        make_folder(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)
        sync_directory(folder.parent)


def check_can_lock() -> None:
    try:
        import fcntl  # noqa: F401
    except ImportError:
        raise InvalidInput(
            "this system has no `flock`, so it cannot hold a peer's directory or a published log",
            remedy="Run the peer on Linux, and reach it from here with a token.",
        ) from None


def lock_file(descriptor: int, *, wait: bool = True, shared: bool = False) -> None:
    """Without `wait`, raises `BlockingIOError` if another holds the lock."""
    check_can_lock()
    import fcntl

    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    fcntl.flock(descriptor, kind | (0 if wait else fcntl.LOCK_NB))


def unlock_file(descriptor: int) -> None:
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN)


def sync_data(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # Nothing less empties the drive's cache there.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


def sync_directory(path: Path) -> None:
    if not hasattr(os, "O_DIRECTORY"):
        # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
