"""Objects as files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fednode.errors import StorageFailure
from fednode.file_writing import lock_file, make_folder, sync_directory, write_file
from fednode.store.blobs.objects import Purpose

_CHUNK_BYTES = 2**20


class FolderObjects:
    def __init__(self, root: Path, purpose: Purpose, top: str = "") -> None:
        """Without the folder `top`, the whole disk is taken to be missing, and not one object."""
        self.location = str(root)
        self._root = root
        self._purpose = purpose
        self._top = top

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        path = self._root / name
        with self._reaching(), path.open("rb") as stream:
            size = max(os.fstat(stream.fileno()).st_size - start, 0)
            self._purpose.check_size(path, size)
            stream.seek(max(start, 0))
            return stream.read(size if length is None else min(length, size))
        return None

    def put(self, name: str, data: bytes) -> None:
        path = self._root / name
        try:
            make_folder(path.parent, 0o700)
            # A fixed name, so that `delete` also finds what a crash left.
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with open(os.open(_partial(path), flags, 0o600), "wb") as stream:
                for start in range(0, len(data), _CHUNK_BYTES):
                    stream.write(memoryview(data)[start : start + _CHUNK_BYTES])
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(_partial(path), path)
            sync_directory(path.parent)
        except OSError as error:
            raise StorageFailure(f"cannot write {path}: {error.strerror}") from error

    def publish(self, name: str, data: bytes, *, replacing: bytes | None = None) -> bool:
        path = self._root / name
        try:
            make_folder(path.parent)
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                lock_file(folder)
                if self.get(name) != replacing:
                    # Its writer may have died between the rename and the sync.
                    os.fsync(folder)
                    return False
                write_file(path, data)
                return True
            finally:
                os.close(folder)
        except OSError as error:
            raise StorageFailure(
                f"cannot write {path}: {error.strerror}",
                remedy="Check that the location is writable and has space.",
            ) from error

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
            has_disk = not self._top or (self._root / self._top).is_dir()
            if not (isinstance(error, FileNotFoundError) and has_disk):
                away = self._purpose.folder_away
                raise away(f"{self.location} is out of reach: {error.strerror}") from error


def _partial(path: Path) -> Path:
    return path.with_name(path.name + ".part")
