"""The framing of a .fedproof file: a magic line, length-delimited records, and a count."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, takewhile
from typing import BinaryIO

from fednode.errors import LimitExceeded, Malformed, NewerFormat
from fednode.graph.fields.values import MAX_BODY_BYTES
from fednode.graph.header import MAX_HEADER_BYTES
from fednode.graph.limits.allowance import Allowance
from fednode.graph.wire import parse_exact
from fednode.v1 import bundle_pb2 as pb

VERSION = 1
MAGIC = b"fedproof/%d\n" % VERSION

# The largest node, and room for its salts and framing.
MAX_RECORD_BYTES = MAX_BODY_BYTES + MAX_HEADER_BYTES + 2**20

_ANY_MAGIC = re.compile(rb"fedproof/([1-9][0-9]{0,3})\n")
_MAX_LENGTH_BYTES = 4
# What stays in memory of a record: this much, and a multiple of its bytes, a body's apart.
_HELD_OF_A_RECORD = 2048
_HELD_OF_A_BYTE = 10
_HELD_OF_A_MANIFEST_BYTE = 4
# A smaller file is judged about as soon as it could be weighed.
_WORTH_WEIGHING_BYTES = 2**22


def encode(records: Iterable[pb.Record]) -> Iterator[bytes]:
    yield MAGIC
    count = 0
    for record in records:
        yield _framed(record)
        count += 1
    yield _framed(pb.Record(end=pb.End(records=count)))


def read_records(stream: BinaryIO, allowance: Allowance | None = None) -> Iterator[pb.Record]:
    """Nothing read is known to be a whole bundle until the iterator ends."""
    _check_magic(stream.readline(len(MAGIC) + 3))
    count = 0
    while True:
        length = _read_length(stream)
        if allowance:
            allowance.read(length)
        record = parse_exact(pb.Record, _read_exactly(stream, length))
        if allowance:
            allowance.hold(_held(record, length), nodes=record.HasField("entry"))
        if record.HasField("end"):
            break
        yield record
        count += 1
    if record.end.records != count:
        raise Malformed(f"the bundle holds {count} records, and says {record.end.records}")
    if stream.read(1):
        raise Malformed("the bundle goes on after its end")


def weigh(file: BinaryIO, allowance: Allowance) -> None:
    """Refuses a file that is too large before any of it is verified. Damage is left for that."""
    size = os.fstat(file.fileno()).st_size
    if size < _WORTH_WEIGHING_BYTES or not file.seekable():
        return
    start = file.tell()
    with suppress(Malformed):
        for _ in read_records(file, allowance):
            allowance.check_size(size)
    file.seek(start)
    allowance.start_over()


def _held(record: pb.Record, length: int) -> int:
    if record.HasField("entry"):
        length = len(record.entry.header)
    each = _HELD_OF_A_MANIFEST_BYTE if record.HasField("manifest") else _HELD_OF_A_BYTE
    return _HELD_OF_A_RECORD + each * length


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
        raise LimitExceeded(f"a bundle's record holds at most {MAX_RECORD_BYTES >> 20} MiB")
    prefix = bytearray()
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return bytes(prefix) + data


def _check_magic(line: bytes) -> None:
    if line == MAGIC:
        return
    if match := _ANY_MAGIC.fullmatch(line):
        raise NewerFormat(f"the bundle has format {int(match[1])}; this release reads {VERSION}")
    if not line:
        raise Malformed("the file is empty")
    if line.startswith((b"\xef\xbb\xbffedproof/", MAGIC[:-1] + b"\r")):
        raise Malformed("the bundle was saved as text (a BOM or CRLF was added), which alters it")
    raise Malformed("the file does not start like a .fedproof bundle")


def _read_length(stream: BinaryIO) -> int:
    length = 0
    for place in range(_MAX_LENGTH_BYTES):
        (byte,) = _read_exactly(stream, 1)
        length |= (byte & 0x7F) << (7 * place)
        if byte == 0:
            raise Malformed("a record is empty, or its length is padded")
        if byte < 0x80:
            if length <= MAX_RECORD_BYTES:
                return length
            break
    raise Malformed(f"a record claims more than {MAX_RECORD_BYTES >> 20} MiB")


def _read_exactly(stream: BinaryIO, length: int) -> bytes:
    data = stream.read(length)
    if len(data) == length:
        return data
    # A pipe may give less than was asked for before it ends.
    whole = bytearray(data)
    while len(whole) < length:
        more = stream.read(length - len(whole))
        if not more:
            raise Malformed("the bundle is cut short")
        whole += more
    return bytes(whole)
