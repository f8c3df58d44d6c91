"""Writes a .fedproof file, merges several, and weighs one. `verify.framing` reads them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, takewhile
from typing import BinaryIO

from fednode.errors import LimitExceeded, Malformed
from fednode.graph.limits.allowance import Allowance
from fednode.proof.trusted_core.framing import (
    MAGIC,
    MAX_RECORD_BYTES,
    most_held,
    read_length,
    read_records,
)
from fednode.v1 import bundle_pb2 as pb

# A smaller file is judged about as soon as it could be weighed.
_WORTH_WEIGHING_BYTES = 2**22


def encode(records: Iterable[pb.Record]) -> Iterator[bytes]:
    yield MAGIC
    count = 0
    for record in records:
        yield _framed(record)
        count += 1
    yield _framed(pb.Record(end=pb.End(records=count)))


def weigh(file: BinaryIO, allowance: Allowance) -> None:
    """Refuses a file that is too large before any of it is verified. Damage is left for that."""
    size = os.fstat(file.fileno()).st_size
    if size < _WORTH_WEIGHING_BYTES or not file.seekable():
        return
    start = file.tell()
    surely_fits = size <= allowance.limits.bytes and _fits_by_lengths(file, size, allowance)
    file.seek(start)
    if surely_fits:
        return
    with suppress(Malformed):
        for _ in read_records(file, allowance):
            allowance.check_size(size)
    file.seek(start)
    allowance.start_over()


def _fits_by_lengths(file: BinaryIO, size: int, allowance: Allowance) -> bool:
    """Several times quicker than parsing the records."""
    at, most = file.seek(len(MAGIC), os.SEEK_CUR), 0
    with suppress(Malformed):
        while at < size and allowance.has_room(most):
            length = read_length(file)
            at, most = file.seek(length, os.SEEK_CUR), most + most_held(length)
    return allowance.has_room(most)


def merged(parts: Sequence[BinaryIO]) -> Iterator[pb.Record]:
    """Manifests come first, once each. Sections are simply put one after another."""

    def records(part: BinaryIO) -> Iterator[pb.Record]:
        part.seek(0)
        return read_records(part)

    leading = (takewhile(lambda one: one.HasField("manifest"), records(part)) for part in parts)
    for note in dict.fromkeys(record.manifest for record in chain.from_iterable(leading)):
        yield pb.Record(manifest=note)
    for part in parts:
        yield from (record for record in records(part) if not record.HasField("manifest"))


def _framed(record: pb.Record) -> bytes:
    data = record.SerializeToString()
    length = len(data)
    if length > MAX_RECORD_BYTES:
        raise LimitExceeded(f"a bundle's record has at most {MAX_RECORD_BYTES >> 20} MiB")
    prefix = bytearray()
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return bytes(prefix) + data
