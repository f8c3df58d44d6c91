"""The folder or bucket that holds bodies. Invariant: when `put` returns, the object is durable."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from fednode.errors import Damaged, ObjectsAway, StorageFailure
from fednode.files import make_folder, sync_directory
from fednode.store.schema import SHELF, STORE_ID, Meta
from fednode.store.tables.extents import BODIES, PACKS, top_of

CHUNK_BYTES = 2**20
OBJECTS_FOLDER = "objects"
COLD_FOLDER = "cold"

_NAME = re.compile(f"({BODIES}[0-9a-f]{{2}}/|{PACKS})[0-9a-f]+")


class Shelf(Protocol):
    location: str

    def put(self, name: str, data: bytes) -> None: ...

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        """None if there is no such object. A short object gives fewer bytes."""

    def delete(self, name: str) -> None: ...


@dataclass
class Shelves:
    """Contacts nothing until a body is needed. An empty location is the default folder."""

    base: Path
    objects: str = ""
    cold: str = ""

    def of(self, name: str) -> Shelf:
        if not _NAME.fullmatch(name):
            raise Damaged(f"{name!r:.200} is not the name of an object")
        return self.at(top_of(name))

    def at(self, top: str) -> Shelf:
        return self._cold if top == PACKS else self._objects

    def mark(self, top: str, store: str | None) -> None:
        self.at(top).put(_marker(top, store), b"")

    def check_marked(self, top: str, store: str | None) -> None:
        """An empty mount point or a wrong bucket must not pass for the place that was used."""
        shelf, marker = self.at(top), _marker(top, store)
        if shelf.read(marker) is None:
            raise ObjectsAway(f"{shelf.location} is out of reach, or has lost {marker}")

    def check_reached(self, top: str, meta: Meta) -> None:
        """As `check_marked`, if anything was ever put there."""
        if meta.get(SHELF + top):
            self.check_marked(top, meta.get(STORE_ID))

    def is_local(self, top: str) -> bool:
        """It lies by the peer's directory, so a copy of that directory has another."""
        location = self.cold if top == PACKS else self.objects
        return not (location.startswith("s3://") or os.path.isabs(location))

    @cached_property
    def _objects(self) -> Shelf:
        return self._at(self.objects or OBJECTS_FOLDER, BODIES)

    @cached_property
    def _cold(self) -> Shelf:
        return self._at(self.cold or COLD_FOLDER, PACKS)

    def _at(self, location: str, top: str) -> Shelf:
        if location.startswith("s3://"):
            from fednode.store.blobs.s3 import S3Shelf

            return S3Shelf(location)
        return FolderShelf(self.base / location, top)


class FolderShelf:
    def __init__(self, root: Path, top: str) -> None:
        self.location = str(root)
        self._root = root
        self._top = root / top

    def put(self, name: str, data: bytes) -> None:
        path = self._root / name
        try:
            make_folder(path.parent, 0o700)
            # A fixed name, so that `delete` also finds what a crash left.
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with open(os.open(_partial(path), flags, 0o600), "wb") as stream:
                for start in range(0, len(data), CHUNK_BYTES):
                    stream.write(memoryview(data)[start : start + CHUNK_BYTES])
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(_partial(path), path)
            sync_directory(path.parent)
        except OSError as error:
            raise StorageFailure(f"cannot write {path}: {error.strerror}") from error

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        with self._reaching(), (self._root / name).open("rb") as stream:
            size = max(os.fstat(stream.fileno()).st_size - start, 0)
            stream.seek(max(start, 0))
            return stream.read(size if length is None else min(length, size))
        return None

    def delete(self, name: str) -> None:
        path = self._root / name
        with self._reaching():
            for file in (path, _partial(path)):
                with suppress(FileNotFoundError):
                    file.unlink()
            sync_directory(path.parent)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """A file that is not there ends the block, unless the whole disk is not there."""
        try:
            yield
        except OSError as error:
            if not isinstance(error, FileNotFoundError) or not self._top.is_dir():
                raise ObjectsAway(f"{self.location} is out of reach: {error.strerror}") from error


def _marker(top: str, store: str | None) -> str:
    return f"{top}store-{store}"


def _partial(path: Path) -> Path:
    return path.with_name(path.name + ".part")
