"""Protobuf parsing on which all parsers agree.

A part of two bytes can take two hundred once parsed, so the parts are counted first.
"""

from __future__ import annotations

from typing import TypeVar, cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from fednode.errors import LimitExceeded, Malformed
from fednode.files import memory_error
from fednode.graph.limits.meter import note_want_of_memory

M = TypeVar("M", bound=Message)


# The fullest census record of a bundle has fewer of each, and so has the fullest header.
MAX_MESSAGES = 2_000_000
MAX_WIRE_FIELDS = 8_000_000
# Each message of an OTLP request goes on to take up to 1 kB, as dicts and structs.
MAX_OTLP_MESSAGES = 500_000

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_TEXT_TYPES = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
# The parser's own limit.
_MOST_LEVELS = 100


def parse_exact(shape: type[M], data: bytes) -> M:
    """Refuses unknown fields, repeated singular ones, spelt-out defaults and padded numbers.

    Each of those makes the input longer than its content needs, so one comparison finds
    them all without depending on the order in which a library writes fields.
    """
    try:
        check_parts(shape, data)
        message = shape.FromString(data)
    except DecodeError as error:
        raise Malformed(f"a {shape.__name__} does not parse") from error
    except LimitExceeded as error:
        raise Malformed(str(error)) from None
    except MemoryError:
        note_want_of_memory(f"a {shape.__name__}")
        raise memory_error(f"a {shape.__name__}") from None
    message.DiscardUnknownFields()
    if message.ByteSize() != len(data):
        raise Malformed(f"a {shape.__name__} has an unknown, repeated or padded field")
    return message


def check_parts(shape: type[Message], data: bytes, most: int | None = None) -> None:
    """Raises DecodeError where it cannot count, so that nothing uncounted gets to the parser."""
    is_otlp = shape.DESCRIPTOR.full_name.startswith("opentelemetry.")
    most = most or (MAX_OTLP_MESSAGES if is_otlp else MAX_MESSAGES)
    if len(data) <= 2 * most:
        return
    try:
        messages, fields = _count_parts(cast("Descriptor", shape.DESCRIPTOR), data)
    except (IndexError, KeyError):
        raise DecodeError("a field is cut short, or is of no known type") from None
    if messages > most or fields > MAX_WIRE_FIELDS:
        raise LimitExceeded(
            f"a {shape.__name__} holds at most {most:,} protobuf messages "
            f"and {MAX_WIRE_FIELDS:,} protobuf fields"
        )


def _count_parts(shape: Descriptor, data: bytes) -> tuple[int, int]:
    """Stops once either count is past its limit."""
    layouts = {shape: _layout(shape)}
    nested, packed = layouts[shape]
    outer: list[tuple[dict[int, Descriptor], set[int], int]] = []
    at, end, messages, fields = 0, len(data), 0, 0
    while messages <= MAX_MESSAGES and fields <= MAX_WIRE_FIELDS:
        if at >= end:
            if at > end:
                raise DecodeError("a field runs past the end of its message")
            if not outer:
                break
            nested, packed, end = outer.pop()
            continue
        fields += 1
        tag, at = (data[at], at + 1) if data[at] < 0x80 else varint(data, at)
        if tag & 7 not in (_VARINT, _SIZED):
            at += _FIXED_BYTES[tag & 7]
            continue
        number, at = (data[at], at + 1) if data[at] < 0x80 else varint(data, at)
        if tag in nested:
            messages += 1
            if number:
                outer.append((nested, packed, end))
                if len(outer) > _MOST_LEVELS:
                    raise DecodeError("messages are nested too deeply")
                inner, end = nested[tag], at + number
                nested, packed = layouts.get(inner) or layouts.setdefault(inner, _layout(inner))
        elif tag & 7 == _SIZED:
            at += number
            if tag in packed:
                fields += number
    return messages, fields


def _layout(shape: Descriptor) -> tuple[dict[int, Descriptor], set[int]]:
    """By tag: the messages inside it, and the fields in which each byte can be a number."""
    tags = {field.number << 3 | _SIZED: field for field in shape.fields}
    nested = {tag: field.message_type for tag, field in tags.items() if field.message_type}
    return nested, {tag for tag, field in tags.items() if field.type not in _TEXT_TYPES}


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    number = 0
    for place in range(10):
        number |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return number, at + place + 1
    raise DecodeError("a number is too long")


def as_varint(number: int) -> bytes:
    data = b""
    while number > 0x7F:
        data += b"%c" % (number & 0x7F | 0x80)
        number >>= 7
    return data + b"%c" % number
