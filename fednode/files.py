"""Reading files within a limit, with errors that name the file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from fednode.errors import BadFile, LimitExceeded

T = TypeVar("T")
StrPath = str | os.PathLike[str]

# The settings, whose file marks a directory as a peer's.
CONFIG = "fednode.toml"
GATEWAY_CONFIG = "gateway.toml"
# Only a replica's directory has it.
ENGINE_KEY = "keys/engine.key"

MAX_SMALL_FILE_BYTES = 16 * 2**20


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
    with parsing(path):
        return msgspec.json.decode(read_text(path), type=shape)


@contextmanager
def parsing(path: StrPath) -> Iterator[None]:
    try:
        with within_memory(path):
            yield
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise BadFile(f"{path}: {error}", remedy="Correct that part of the file.") from error


def has_file(folder: Path, name: str) -> bool:
    try:
        return (folder / name).exists()
    except OSError as error:
        raise BadFile(f"cannot read {folder}: {error.strerror}") from error


def is_replica(directory: Path) -> bool:
    """Without reading its settings, which a program that only connects never does."""
    return has_file(directory, ENGINE_KEY)
