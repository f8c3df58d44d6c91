"""Takes requests out of what holds them: compression, the Collector's frames, JSON or protobuf."""

from __future__ import annotations

import codecs
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import zstandard

from fednode.errors import InvalidInput, LimitExceeded
from fednode.integrations.otlp.files import json_text, other_formats, protobuf
from fednode.integrations.otlp.files.stream import ByteStream

MAX_BYTES = 2**30
# What is unpacked may be so many times what has been read, beyond an allowance.
MAX_GROWTH = 500
_ALLOWANCE = 8 * 2**20
# A gzip file of the Collector's frames, each in zstd, has three.
_MAX_LAYERS = 4
# zstd unpacks all that it is given, and this much can become 32 MiB.
_PACKED_PIECE = 1024
_HEAD_BYTES = 4096

_GZIP = re.compile(rb"\x1f\x8b")
# The second is a frame that a reader passes over, as pzstd writes.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
# A length in four bytes, then the start of a request. Many zeros are damage, not empty requests.
_FRAME = re.compile(rb"[\0-\x08]...[\n\x12{\x28]|\0{4}(?!\0{4})", re.DOTALL)
# JSON may start with a line feed too, but cannot hold the tag of a second field.
_PROTOBUF = re.compile(rb"\n[^\x12]*\x12")
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise LimitExceeded(f"a file of traces takes at most {MAX_BYTES >> 20:,} MiB, unpacked")


class Unpacker:
    """Gives each request as JSON's values, with its place."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.was_packed = False
        self._file = ByteStream(pieces)
        self._unpacked = 0

    def __iter__(self) -> Iterator[tuple[str, object]]:
        return self._requests(self._file, 0)

    def _requests(self, stream: ByteStream, layers: int) -> Iterator[tuple[str, object]]:
        if layers > _MAX_LAYERS:
            raise LimitExceeded(f"it is packed more than {_MAX_LAYERS} times over")
        # Files that were joined end to end need not be of one kind.
        while head := stream.peek(_HEAD_BYTES):
            if _GZIP.match(head) or _ZSTD.match(head):
                self.was_packed = True
                unpacked = ByteStream(self._decompressed(stream), " of the unpacked data")
                yield from self._requests(unpacked, layers + 1)
            elif _FRAME.match(head):
                within = f" of the frame at {stream.place}"
                frame = stream.take_request(4, int.from_bytes(head[:4]))
                yield from self._requests(ByteStream([frame], within), layers + 1)
            elif _PROTOBUF.match(head):
                yield from protobuf.requests_in(stream)
            elif head.startswith(_UTF16):
                yield from json_text.values_in(stream, "utf-16")
            elif json_text.may_start(head):
                yield from json_text.values_in(stream, "utf-8")
            elif stream.taken:
                raise InvalidInput(f"it is cut off or damaged: no request starts at {stream.place}")
            else:
                raise other_formats.refusal(other_formats.name_of_bytes(head))

    def _decompressed(self, stream: ByteStream) -> Iterator[bytes]:
        """Members that follow each other are one stream, since a request may lie across two."""
        while (is_gzip := _GZIP.match(stream.peek(4))) or _ZSTD.match(stream.peek(4)):
            name = "gzip" if is_gzip else "zstd"
            member: Any = (
                zlib.decompressobj(16 + zlib.MAX_WBITS)
                if is_gzip
                else zstandard.ZstdDecompressor().decompressobj()
            )
            while not member.eof:
                if not (packed := stream.peek(_PACKED_PIECE)):
                    raise InvalidInput(f"its {name} data is cut off at {stream.place}")
                try:
                    piece = member.decompress(packed)
                except (zlib.error, zstandard.ZstdError) as error:
                    raise InvalidInput(
                        f"its {name} data is damaged near {stream.place}: {error}"
                    ) from None
                stream.take(len(packed) - len(member.unused_data))
                self._count(len(piece))
                yield piece

    def _count(self, size: int) -> None:
        self._unpacked += size
        check_size(self._unpacked)
        if self._unpacked > _ALLOWANCE + MAX_GROWTH * self._file.taken:
            raise LimitExceeded(
                f"it unpacks to more than {MAX_GROWTH} times its size",
                remedy="If you trust the file, unpack it first. Nothing was imported.",
            )
