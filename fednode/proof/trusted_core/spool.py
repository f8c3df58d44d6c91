"""Keeps verified headers and bodies out of memory.

They are copied to an unnamed file, so a change to the bundle cannot alter what is read later.
"""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import IO, Any

from fednode.errors import StorageFailure
from fednode.graph.header import Header, split_header
from fednode.graph.limits.meter import check_time
from fednode.graph.refs import Ref
from fednode.v1 import node_pb2 as pb

_IN_MEMORY_BYTES = 2**20
_PARSED_HEADERS = 512
_SHARED_VALUES = 4096
# A larger one stays parsed, so that no bundle can make reading one again costly.
_MOST_SPOOLED_HEADER_BYTES = 4096

# Where some bytes start, and in the low bits their length. A pair takes four times the room.
Span = int
_LENGTH_BITS = 32

_Parts = tuple[bytes, pb.Core, pb.Envelope]


class _Spool:
    """Written by one thread. After that, any thread or forked process may read."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._written = 0
        # What follows the file's bytes. A small bundle needs no file.
        self._tail = bytearray()

    def add(self, data: bytes) -> Span:
        start = self._written + len(self._tail)
        if len(self._tail) + len(data) <= _IN_MEMORY_BYTES:
            self._tail += data
        else:
            self._write(data)
        return start << _LENGTH_BITS | len(data)

    def read(self, span: Span) -> bytes:
        start, length = span >> _LENGTH_BITS, span % 2**_LENGTH_BITS
        if self._file is None or start >= self._written:
            start -= self._written
            return bytes(self._tail[start : start + length])
        try:
            return _read_at(self._file.fileno(), length, start)
        except OSError as error:
            raise _failure(error) from error

    def _write(self, data: bytes) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - nodes outlive any block
                weakref.finalize(self, self._file.close)
            self._file.seek(0, os.SEEK_END)
            self._file.writelines((self._tail, data))
            self._file.flush()
        except OSError as error:
            raise _failure(error) from error
        self._written += len(self._tail) + len(data)
        self._tail.clear()


if sys.platform == "win32":
    _SEEKING = threading.Lock()

    def _read_at(file: int, length: int, start: int) -> bytes:
        with _SEEKING:
            os.lseek(file, start, os.SEEK_SET)
            return os.read(file, length)
else:
    # Forked processes share the file's position, which this does not use.
    _read_at = os.pread


class SpooledBodies:
    """By commitment, which a refusal shares with its retry."""

    def __init__(self) -> None:
        self._spool = _Spool()
        self._first: dict[bytes, Span] = {}
        self._further: dict[bytes, list[Span]] = {}

    def add(self, body: pb.Body) -> Span:
        """It opens nothing until it is given to `open`."""
        return self._spool.add(body.SerializeToString())

    def open(self, commitment: bytes, span: Span) -> None:
        if self._first.setdefault(commitment, span) != span:
            self._further.setdefault(commitment, []).append(span)

    def united(self, commitment: bytes) -> pb.Body | None:
        """Openings of one commitment have the same names, so they unite field by field."""
        if commitment not in self._first:
            return None
        body = self._read(self._first[commitment])
        for span in self._further.get(commitment, ()):
            for kept, other in zip(body.fields, self._read(span).fields, strict=True):
                if kept.commitment:
                    kept.CopyFrom(other)
        return body

    def _read(self, span: Span) -> pb.Body:
        check_time()
        return pb.Body.FromString(self._spool.read(span))


class SpooledHeaders:
    """A parsed header takes 3 kB, so only those that were last used stay parsed."""

    def __init__(self) -> None:
        self._spool = _Spool()
        # Runs of one shape have the same envelopes.
        envelope_from = lru_cache(_PARSED_HEADERS)(pb.Envelope.FromString)
        self._parts_at = lru_cache(_PARSED_HEADERS)(partial(_parts, self._spool, envelope_from))
        # Gives an equal value that is in memory already, if one was met lately.
        self._shared: Callable[[Any], Any] = lru_cache(_SHARED_VALUES)(lambda value: value)

    def add(self, header: Header) -> SpooledHeader:
        if len(header.raw) > _MOST_SPOOLED_HEADER_BYTES:
            parts = header.raw, header.core, header.envelope
            return SpooledHeader(header, 0, lambda _: parts, self._shared)
        return SpooledHeader(header, self._spool.add(header.raw), self._parts_at, self._shared)


def _parts(spool: _Spool, envelope_from: Callable[[bytes], pb.Envelope], span: Span) -> _Parts:
    raw = spool.read(span)
    core, envelope = split_header(raw)
    return raw, pb.Core.FromString(core), envelope_from(envelope)


class SpooledHeader(Header):
    """Holds what the checks ask of every node as plain values, and reads the rest on demand."""

    __slots__ = (
        "_parts_at",
        "_span",
        "commitment",
        "has_tallies",
        "history",
        "is_decided",
        "kind",
        "lineage",
        "parent_refs",
        "seq",
        "under",
    )
    under: Ref | None

    def __init__(
        self,
        header: Header,
        span: Span,
        parts_at: Callable[[Span], _Parts],
        shared: Callable[[Any], Any],
    ) -> None:
        self._span, self._parts_at = span, parts_at
        core, judged = header.core, header.judged
        self.ref = shared(Ref(shared(core.partition), header.ref.id))
        self.kind: str = shared(core.kind)
        self.lineage: str = shared(core.lineage)
        self.seq = core.seq
        self.commitment = core.body
        self.history: bytes = shared(header.envelope.history)
        self.parent_refs: tuple[Ref, ...] = tuple(map(shared, header.parents))
        self.under = shared(header.under)
        self.is_decided = judged.HasField("decision")
        self.has_tallies = bool(judged.decision.tallies)

    @property
    def parents(self) -> list[Ref]:
        return list(self.parent_refs)

    @property
    def raw(self) -> bytes:  # type: ignore[override]
        return self._parts_at(self._span)[0]

    @property
    def core(self) -> pb.Core:  # type: ignore[override]
        return self._parts_at(self._span)[1]

    @property
    def envelope(self) -> pb.Envelope:  # type: ignore[override]
        return self._parts_at(self._span)[2]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy needs no spool."""
        return Header, (*self._parts_at(self._span), self.ref)


def _failure(error: OSError) -> StorageFailure:
    return StorageFailure(
        f"cannot keep the bundle's nodes in a temporary file: {error.strerror}",
        remedy="Free some space, or set TMPDIR to a folder with room for the bundle.",
    )
