"""Reads the framing of a .fedproof file: a magic line, length-delimited records, and a count."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO

from fednode.errors import Malformed, NewerFormat
from fednode.graph.commitments import MAX_BODY_BYTES
from fednode.graph.header import MAX_HEADER_BYTES
from fednode.graph.limits.meter import CostMeter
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


def read_records(stream: BinaryIO, meter: CostMeter | None = None) -> Iterator[pb.Record]:
    """Nothing read is known to be a whole bundle until the iterator ends."""
    _check_magic(stream.readline(len(MAGIC) + 3))
    count = 0
    while True:
        length = read_length(stream)
        if meter:
            meter.read(length)
        record = parse_exact(pb.Record, _read_exactly(stream, length))
        if meter:
            meter.hold(_held(record, length), nodes=record.HasField("entry"))
        if record.HasField("end"):
            break
        yield record
        count += 1
    if record.end.records != count:
        raise Malformed(f"the bundle has {count} records, and says {record.end.records}")
    if stream.read(1):
        raise Malformed("the bundle goes on after its end")


def _held(record: pb.Record, length: int) -> int:
    if record.HasField("entry"):
        length = len(record.entry.header)
    each = _HELD_OF_A_MANIFEST_BYTE if record.HasField("manifest") else _HELD_OF_A_BYTE
    return _HELD_OF_A_RECORD + each * length


def most_held(length: int) -> int:
    """Whatever a record of that length holds."""
    return _HELD_OF_A_RECORD + _HELD_OF_A_BYTE * length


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


def read_length(stream: BinaryIO) -> int:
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
