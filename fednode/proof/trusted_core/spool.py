"""Keeps verified headers and bodies out of memory.

They are copied to an unnamed file, so a change to the bundle cannot alter what is read later.
"""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import starmap
from typing import IO, Any, NamedTuple

from fednode.errors import StorageFailure
from fednode.graph.header import Header, split_header
from fednode.graph.limits.meter import check_time
from fednode.graph.refs import Ref
from fednode.v1 import node_pb2 as pb

_IN_MEMORY_BYTES = 2**20
_BLOCK_BYTES = 2**15
_KEPT_BLOCKS = 8
_PARSED_HEADERS = 512
_SHARED_VALUES = 2048
# A larger one stays parsed, so that no bundle can make reading one again costly.
_MOST_SPOOLED_HEADER_BYTES = 4096

# Where some bytes start, and in the low bits their length. A pair takes four times the room.
Span = int
_LENGTH_BITS = 32

_Parts = tuple[bytes, pb.Core, pb.Envelope]
_EnvelopeReader = Callable[[bytes], pb.Envelope]
# What `SpooledHeader` holds, as values that are quick to send between processes.
HeaderGist = tuple[Any, ...]


class _Spool:
    """Written by one thread. After that, any thread or forked process may read."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._written = 0
        # What follows the file's bytes. A small bundle needs no file.
        self._tail = bytearray()
        # Neighbours are read together, so one system call serves many.
        self._block = lru_cache(_KEPT_BLOCKS)(_read_at)

    def add(self, data: bytes) -> Span:
        start = self._written + len(self._tail)
        if len(self._tail) + len(data) <= (_BLOCK_BYTES if self._file else _IN_MEMORY_BYTES):
            self._tail += data
        else:
            self._write(data)
        return start << _LENGTH_BITS | len(data)

    def read(self, span: Span) -> bytes:
        start, length = span >> _LENGTH_BITS, span % 2**_LENGTH_BITS
        if self._file is None or start >= self._written:
            start -= self._written
            return bytes(self._tail[start : start + length])
        block, offset = divmod(start, _BLOCK_BYTES)
        try:
            if offset + length > _BLOCK_BYTES:
                return _read_at(self._file.fileno(), length, start)
            return self._block(self._file.fileno(), _BLOCK_BYTES, block * _BLOCK_BYTES)[
                offset : offset + length
            ]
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
        self._block.cache_clear()


if not hasattr(os, "pread"):
    _SEEKING = threading.Lock()

    def _read_at(file: int, length: int, start: int, /) -> bytes:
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

    def add(self, body: bytes) -> Span:
        """It opens nothing until it is given to `open`."""
        return self._spool.add(body)

    def open(self, commitment: bytes, span: Span) -> None:
        if self._first.setdefault(commitment, span) != span:
            self._further.setdefault(commitment, []).append(span)

    def united(self, commitment: bytes) -> pb.Body | None:
        return united(map(self._spool.read, self._spans(commitment)))

    def openings(self, commitment: bytes, most_bytes: int) -> list[bytes] | None:
        """None if they are larger than that."""
        found = []
        for span in self._spans(commitment):
            if (most_bytes := most_bytes - span % 2**_LENGTH_BITS) < 0:
                return None
            found.append(self._spool.read(span))
        return found

    def _spans(self, commitment: bytes) -> tuple[Span, ...]:
        first = self._first.get(commitment)
        return () if first is None else (first, *self._further.get(commitment, ()))


def united(openings: Iterable[bytes]) -> pb.Body | None:
    """Openings of one commitment have the same names, so they unite field by field."""
    body = None
    for opening in openings:
        check_time()
        other = pb.Body.FromString(opening)
        if body is None:
            body = other
            continue
        for kept, its in zip(body.fields, other.fields, strict=True):
            if kept.commitment:
                kept.CopyFrom(its)
    return body


class SpooledHeaders:
    """A parsed header takes 3 kB, so only those that were last used stay parsed."""

    def __init__(self) -> None:
        spool = _Spool()
        self._add, self.read = spool.add, spool.read
        self._large: dict[Span, _Parts] = {}
        # Runs of one shape have the same envelopes.
        envelope_from = lru_cache(_PARSED_HEADERS)(pb.Envelope.FromString)
        self.parts_at = lru_cache(_PARSED_HEADERS)(
            partial(_parts, spool, self._large, envelope_from)
        )
        # These give an equal value that is in memory already, if one was met lately.
        shared: Callable[[Any], Any] = lru_cache(_SHARED_VALUES)(lambda value: value)
        self.names = lru_cache(_SHARED_VALUES)(lambda *names: tuple(map(shared, names)))
        self.traits = lru_cache(_SHARED_VALUES)(Traits)
        self.ref = lru_cache(_SHARED_VALUES)(lambda partition, id: Ref(shared(partition), id))

    def add(self, raw: bytes, gist: HeaderGist) -> SpooledHeader:
        span = self._add(raw)
        if len(raw) > _MOST_SPOOLED_HEADER_BYTES:
            self._large[span] = parts_of(raw)
        return SpooledHeader(self, span, gist)


def _parts(
    spool: _Spool, large: dict[Span, _Parts], envelope_from: _EnvelopeReader, span: Span
) -> _Parts:
    return large.get(span) or parts_of(spool.read(span), envelope_from)


def parts_of(raw: bytes, envelope_from: _EnvelopeReader = pb.Envelope.FromString) -> _Parts:
    core, envelope = split_header(raw)
    return raw, pb.Core.FromString(core), envelope_from(envelope)


def gist_of(header: Header, parents: list[Ref], follows: bool) -> HeaderGist:
    core, judged = header.core, header.judged
    decision = judged.decision
    policy = decision.policy if judged.HasField("decision") else None
    cites, tallies = bool(decision.cites), bool(decision.tallies)
    traits = header.envelope.history, cites, tallies, follows, header.under
    links = [ref[:] for ref in parents]
    return header.ref[:], links, core.seq, core.body, (core.lineage, core.kind, policy), traits


class Traits(NamedTuple):
    """What many nodes have in common, and so is held once."""

    history: bytes
    has_cites: bool
    has_tallies: bool
    # Its envelope was computed again from all of its parents, and is the same.
    follows_parents: bool
    under: Ref | None


class SpooledHeader(Header):
    """Holds what the checks ask of every node as plain values, and reads the rest on demand."""

    __slots__ = (
        "_kept",
        "_parents",
        "_span",
        "commitment",
        "kind",
        "lineage",
        "policy",
        "seq",
        "traits",
    )
    commitment: bytes
    kind: str
    lineage: str
    # The id that its decision cites, which may be empty. None if it has no decision.
    policy: bytes | None
    seq: int

    def __init__(self, kept: SpooledHeaders, span: Span, gist: HeaderGist) -> None:
        self._kept, self._span = kept, span
        ref, parents, self.seq, self.commitment, names, traits = gist
        self.ref, refs = kept.ref(*ref), tuple(starmap(kept.ref, parents))
        # Most nodes have one parent, and then need no tuple.
        self._parents = refs[0] if len(refs) == 1 else refs
        self.lineage, self.kind, self.policy = kept.names(*names)
        self.traits = kept.traits(*traits)

    @property
    def parent_refs(self) -> tuple[Ref, ...]:
        return (self._parents,) if isinstance(self._parents, Ref) else self._parents

    @property
    def under(self) -> Ref | None:
        return self.traits.under

    def stored(self) -> bytes:
        """As `raw`, and parses nothing."""
        return self._kept.read(self._span)

    @property
    def parents(self) -> list[Ref]:
        return list(self.parent_refs)

    @property
    def raw(self) -> bytes:  # type: ignore[override]
        return self._kept.parts_at(self._span)[0]

    @property
    def core(self) -> pb.Core:  # type: ignore[override]
        return self._kept.parts_at(self._span)[1]

    @property
    def envelope(self) -> pb.Envelope:  # type: ignore[override]
        return self._kept.parts_at(self._span)[2]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy needs no spool."""
        return Header, (*self._kept.parts_at(self._span), self.ref)


def _failure(error: OSError) -> StorageFailure:
    return StorageFailure(
        f"cannot keep the bundle's nodes in a temporary file: {error.strerror}",
        remedy="Free some space, or set TMPDIR to a folder with room for the bundle.",
    )
