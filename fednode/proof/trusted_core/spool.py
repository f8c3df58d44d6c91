"""Keeps verified bodies out of memory.

They are copied to an unnamed file, so a change to the bundle cannot alter what is read later.
"""

from __future__ import annotations

import tempfile
import threading
import weakref
from collections.abc import Sequence

from fednode.errors import StorageFailure
from fednode.graph.limits.meter import check_time
from fednode.v1 import node_pb2 as pb

_IN_MEMORY_BYTES = 2**20

Span = tuple[int, int]


class Spool:
    """Written first, by one thread; then read, by any."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 - nodes outlive any block
        self._size = 0
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, body: pb.Body) -> Span:
        data = body.SerializeToString()
        try:
            self._file.write(data)
        except OSError as error:
            raise _failure(error) from error
        self._size += len(data)
        return self._size - len(data), len(data)

    def united(self, spans: Sequence[Span]) -> pb.Body:
        """Openings of one commitment have the same names, so they unite field by field."""
        body = self._read(spans[0])
        for span in spans[1:]:
            for kept, other in zip(body.fields, self._read(span).fields, strict=True):
                if kept.commitment:
                    kept.CopyFrom(other)
        return body

    def _read(self, span: Span) -> pb.Body:
        check_time()
        try:
            with self._lock:
                self._file.seek(span[0])
                data = self._file.read(span[1])
        except OSError as error:
            raise _failure(error) from error
        return pb.Body.FromString(data)


def _failure(error: OSError) -> StorageFailure:
    return StorageFailure(
        f"cannot keep the bundle's fields in a temporary file: {error.strerror}",
        remedy="Free some space, or set TMPDIR to a folder with room for the bundle.",
    )
