"""The file beside a SQLite store that holds commits which the database does not have yet.

Each record is the statements of one commit. It counts only while the database has the epoch that
its checksum covers, so no record is applied twice, or to another state than it was made for.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from msgspec import msgpack

from fednode.errors import Damaged, StorageFailure, StoreBusy
from fednode.file_writing import lock_file, sync_data, sync_directory
from fednode.processes import in_children
from fednode.store.sql.database import Params

SUFFIX = "-redo"
# Each record starts a block, so that a torn write harms no earlier one.
BLOCK_BYTES = 4096

_FILE_BYTES = 256 * BLOCK_BYTES
# A record's length and checksum.
_HEAD = struct.Struct("<II")


def encode_statement(sql: str, rows: Iterable[Params]) -> bytes:
    return msgpack.encode((sql, rows))


def decode_statement(statement: bytes) -> tuple[str, list[Params]]:
    sql, rows = msgpack.decode(statement)
    return sql, rows


class RedoFile:
    def __init__(self, database: Path) -> None:
        self._path = Path(os.path.realpath(database) + SUFFIX)
        self._file: FileIO | None = None
        self._epoch = self._end = 0
        # A forked child would keep the lock, and so pass for the writer after that has died.
        in_children(self, RedoFile.close)

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def statements(self, epoch: int) -> list[bytes]:
        """Those of every record up to the first that is torn, or is of another epoch."""
        with self._reporting():
            try:
                data = self._path.read_bytes()
            except FileNotFoundError:
                return []
        found: list[bytes] = []
        at = 0
        while record := _record_at(data, at, epoch):
            found += msgpack.decode(record)
            at += _padded(len(record))
        # Each record is synced before the next is begun, so only the last can be torn.
        later = range(at + BLOCK_BYTES, len(data), BLOCK_BYTES)
        if any(_record_at(data, start, epoch) for start in later) and not self.has_writer():
            raise Damaged(
                f"{self._path} is damaged at byte {at:,}, and holds acknowledged commits",
                remedy="Keep a copy of it. Deleting it lets the peer open without its commits, "
                "which are those of the last fifth of a second before the peer died.",
            )
        return found

    def has_writer(self) -> bool:
        with self._reporting():
            try:
                with self._path.open("rb") as file:
                    lock_file(file.fileno(), wait=False, shared=True)
            except BlockingIOError:
                return True
            except FileNotFoundError:
                pass
        return False

    def check_no_writer(self) -> None:
        if self.has_writer():
            raise StoreBusy(f"another peer is writing to {self._path}")

    def start(self, epoch: int) -> None:
        """The next record takes the place of the first."""
        self._epoch, self._end = epoch, 0
        if self._file is not None:
            return
        with self._reporting():
            file = FileIO(self._path, "w", opener=lambda path, flags: os.open(path, flags, 0o600))
            try:
                lock_file(file.fileno())
                # Written out now, so that a record's sync has no size or extent to store.
                # In blocks, or the kernel may cache it, and so write it, in larger pieces.
                for at in range(0, _FILE_BYTES, BLOCK_BYTES):
                    _write(file, bytes(BLOCK_BYTES), at)
                sync_data(file.fileno())
                sync_directory(self._path.parent)
            except BaseException:
                file.close()
                self._path.unlink()
                raise
        self._file = file

    def try_append(self, statements: list[bytes]) -> bool:
        """Returns once they are durable, or False if there is no room."""
        record, at = msgpack.encode(statements), self._end
        end = at + _padded(len(record))
        if self._file is None or end > _FILE_BYTES:
            return False
        try:
            head = _HEAD.pack(len(record), _checksum(self._epoch, at, record))
            _write(self._file, head + record, at)
            sync_data(self._file.fileno())
        except OSError as error:
            raise self._failure(error) from error
        self._end = end
        return True

    def remove(self) -> None:
        self.close()
        with self._reporting():
            if self.exists():
                self._path.unlink()
                # Or a power cut could bring back a value that has been erased.
                sync_directory(self._path.parent)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> StorageFailure:
        return StorageFailure(f"{self._path}: {error.strerror}")


def _record_at(data: bytes, at: int, epoch: int) -> bytes:
    """Empty if it is torn, or is of another epoch."""
    if at + _HEAD.size > len(data):
        return b""
    length, checksum = _HEAD.unpack_from(data, at)
    if at + _HEAD.size + length > len(data):
        return b""
    record = data[at + _HEAD.size : at + _HEAD.size + length]
    return record if checksum == _checksum(epoch, at, record) else b""


def _checksum(epoch: int, at: int, record: bytes) -> int:
    return zlib.crc32(record, zlib.crc32(struct.pack("<Ii", at, epoch)))


def _padded(length: int) -> int:
    return -(-(_HEAD.size + length) // BLOCK_BYTES) * BLOCK_BYTES


def _write(file: FileIO, data: bytes, at: int) -> None:
    while data:
        written = os.pwrite(file.fileno(), data, at)
        data, at = data[written:], at + written
