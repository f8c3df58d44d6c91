"""OTLP's protobuf form in a file, where nothing says which signal a request holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError

from fednode.errors import InvalidInput
from fednode.graph.wire import MAX_MESSAGES, check_parts, varint
from fednode.integrations.otlp.files.stream import ByteStream

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {_FIXED64: 8, _FIXED32: 4}
_LONGEST_VARINT = 10
# Every signal lists its resources in field 1. Profiles keep their shared tables in field 2.
_RESOURCE_TAG, _TABLES_TAG = b"\n", b"\x12"
# A resource lists its scopes in this field, and a scope its items.
_MEMBERS = 2


def requests_in(stream: ByteStream) -> Iterator[tuple[str, object]]:
    """One for each resource, since requests that are joined end to end have no mark between."""
    signal = ""
    while (tag := stream.peek(1)) == _RESOURCE_TAG or (tag, signal) == (_TABLES_TAG, "profiles"):
        place, head = stream.place, stream.peek(1 + _LONGEST_VARINT)
        try:
            size, header = varint(head, 1)
            group = stream.take_request(header, size)
            if tag == _RESOURCE_TAG:
                signal = _signal(next(_items(group), None))
                yield place, _request(signal, head[:header] + group, group)
        except (DecodeError, IndexError):
            raise InvalidInput(f"the protobuf at {place} is cut off, damaged or not OTLP") from None


def _request(signal: str, request: bytes, group: bytes) -> dict[str, Any]:
    from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    if signal in ("metrics", "profiles"):
        # They are only counted.
        items = [None for _ in _items(group)]
        return {f"resource{signal.title()}": [{f"scope{signal.title()}": [{signal: items}]}]}
    shape = LogsData if signal == "logs" else TracesData
    # A Collector's batch can be larger than a request that the peer would receive.
    check_parts(shape, request, MAX_MESSAGES)
    return MessageToDict(shape.FromString(request))


def _signal(item: memoryview | None) -> str:
    """Nothing in a file names its signal, but each one's items have fields of other types."""
    if item is None:
        return "traces"
    fields = {(number, kind): value for number, kind, value in _fields(item)}
    # A span's start and end.
    if (7, _FIXED64) in fields or (8, _FIXED64) in fields:
        return "traces"
    # A profile's time.
    if (3, _FIXED64) in fields:
        return "profiles"
    # A metric's name or a span's trace id, where a log record has its time.
    if (first := fields.get((1, _SIZED))) is None:
        return "logs"
    is_name = bytes(first).isascii() and bytes(first).decode().isprintable()
    return "metrics" if is_name else "traces"


def _items(group: bytes) -> Iterator[memoryview]:
    return (item for scope in _members(memoryview(group)) for item in _members(scope))


def _members(message: memoryview) -> Iterator[memoryview]:
    return (one for number, kind, one in _fields(message) if (number, kind) == (_MEMBERS, _SIZED))


def _fields(message: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    end = 0
    while end < len(message):
        tag, start = varint(message, end)
        number, kind = divmod(tag, 8)
        if kind == _VARINT:
            end = varint(message, start)[1]
        elif kind == _SIZED:
            size, start = varint(message, start)
            end = start + size
        elif kind in _FIXED_SIZES:
            end = start + _FIXED_SIZES[kind]
        else:
            raise DecodeError
        if end > len(message) or not number:
            raise DecodeError
        yield number, kind, message[start:end]
