"""Cutting a call's messages into chunks, and joining them.

Invariant: a message counts only once its last chunk has come. The start of one may well parse, as
a commit of fewer proposals would.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError

from fednode.errors import LimitExceeded, Malformed
from fednode.v1.chunk_pb2 import CallRequest, CallResponse

# A message up to this size may go whole.
CHUNK_BYTES = 2**20
# A peer sees progress only between chunks, so one must take a client at the slowest pace less
# time than makes it stalled.
_CUT_BYTES = 128 * 1024

Shape = type[CallRequest] | type[CallResponse]


def cut(message: bytes, shape: Shape) -> Iterator[bytes]:
    for start in range(0, len(message) or 1, _CUT_BYTES):
        end = start + _CUT_BYTES
        yield shape(data=message[start:end], more=end < len(message)).SerializeToString()


def join(chunks: Iterable[bytes], shape: Shape, most_bytes: int) -> Iterator[bytes]:
    """Stops reading as soon as a message passes `most_bytes`."""
    message = bytearray()
    for data in chunks:
        try:
            chunk = shape.FromString(data)
        except DecodeError:
            raise Malformed("a chunk does not parse") from None
        part = chunk.data
        if chunk.more and not part:
            raise Malformed("an empty chunk is followed by more")
        if len(message) + len(part) > most_bytes:
            raise LimitExceeded(f"a message is larger than {most_bytes:,} bytes")
        message += part
        if not chunk.more:
            yield _emptied(message)
    if message:
        raise Malformed("a message ends before its last chunk")


def _emptied(buffer: bytearray) -> bytes:
    content = bytes(buffer)
    buffer.clear()
    return content
