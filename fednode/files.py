"""Reading the files that people write, and writing files that survive a crash."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from fednode.errors import BadFile, InvalidInput, LimitExceeded

T = TypeVar("T")
StrPath = str | os.PathLike[str]

# The settings, whose file marks a directory as a peer's.
CONFIG = "fednode.toml"

MAX_SMALL_FILE_BYTES = 16 * 2**20

# The TOML parser takes quadratic time and memory over the parts of one key. A key starts a line,
# or follows a brace or a comma.
LONG_TOML_KEY = re.compile(
    r"""(?:^[ \t\[]*+|[{,][ \t]*+)"""
    r"""(?:(?:[\w-]++|"(?:[^"\\\n]++|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){64}""",
    re.MULTILINE,
)


def memory_error(what: object) -> LimitExceeded:
    """What is parsed can take thirty times the room of its bytes, so size limits are not enough."""
    return LimitExceeded(
        f"parsing {what} needs more memory than this process may use",
        remedy="Allow the process more memory, or split the input.",
    )


@contextmanager
def within_memory(what: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise memory_error(what) from None


@contextmanager
def opened(path: StrPath) -> Iterator[BinaryIO]:
    try:
        stream = Path(path).open("rb")  # noqa: SIM115 - errors of the caller's block are not ours
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise BadFile(f"{str(path)!r:.200} is not a path") from error
    with stream:
        yield stream


def read_bytes(path: StrPath, limit: int = MAX_SMALL_FILE_BYTES) -> bytes:
    with opened(path) as stream:
        try:
            data = stream.read(limit + 1)
        except OSError as error:
            raise BadFile(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limit:
        raise LimitExceeded(f"{path} is larger than {limit:,} bytes")
    return data


def decode_text(data: bytes, source: object) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadFile(
            f"{source} is not UTF-8 text (at byte {error.start})", remedy="Save it as UTF-8."
        ) from error


def read_text(path: StrPath, limit: int = MAX_SMALL_FILE_BYTES) -> str:
    return decode_text(read_bytes(path, limit), path)


def read_json(path: StrPath, shape: type[T]) -> T:
    with _naming(path):
        return msgspec.json.decode(read_text(path), type=shape)


def read_toml(path: StrPath, shape: type[T]) -> T:
    with _naming(path):
        text = read_text(path)
        if LONG_TOML_KEY.search(text):
            raise ValueError("a name has too many dotted parts")
        return msgspec.convert(tomllib.loads(text), type=shape)


@contextmanager
def _naming(path: StrPath) -> Iterator[None]:
    try:
        with within_memory(path):
            yield
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise BadFile(f"{path}: {error}", remedy="Correct that part of the file.") from error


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


def lock_file(descriptor: int, *, wait: bool = True) -> None:
    """Without `wait`, raises `BlockingIOError` if another holds the lock."""
    check_can_lock()
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def unlock_file(descriptor: int) -> None:
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN)


def sync_directory(path: Path) -> None:
    if not hasattr(os, "O_DIRECTORY"):
        # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def has_file(folder: Path, name: str) -> bool:
    try:
        return (folder / name).exists()
    except OSError as error:
        raise BadFile(f"cannot read {folder}: {error.strerror}") from error
