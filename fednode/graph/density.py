"""Counts the parts of JSON and protobuf without parsing them.

A part of two bytes can take two hundred once parsed, so a limit on bytes does not bound memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from fednode.errors import LimitExceeded

# 64 MiB of doubles at full precision have fewer.
MAX_JSON_VALUES = 4_000_000
# The fullest proposal has fewer, with its parents.
MAX_FILE_VALUES = 6_000_000
# The fullest census record of a bundle has fewer of each, and so has the fullest header.
MAX_MESSAGES = 2_000_000
MAX_WIRE_FIELDS = 8_000_000
# Each message of an OTLP request goes on to take up to 1 kB, as dicts and structs.
MAX_OTLP_MESSAGES = 500_000

# One of these comes before each key, and each value but the outermost.
_MARKS = b",:[{"
_ALL_BUT_MARKS_AND_QUOTES = bytes(set(range(256)) - set(_MARKS + b'"'))
_PIECE_BYTES = 2**18

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_TEXT_TYPES = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
# The parser's own limit.
_MOST_LEVELS = 100


def has_too_many_values(documents: Sequence[bytes]) -> bool:
    """Keys count as values, and an empty list or object counts twice."""
    room = MAX_JSON_VALUES - len(documents)
    if sum(map(len, documents)) <= room:
        return False
    if sum(len(one.translate(None, _ALL_BUT_MARKS_AND_QUOTES)) for one in documents) <= room:
        return False
    for document in documents:
        room -= count_values(document, room + 1) - 1
    return room < 0


def count_values(document: bytes, enough: int) -> int:
    """As `has_too_many_values` counts. It stops once it is past `enough`."""
    return _count_values(_marks_of(document), enough)


def check_file_values(text: str, what: object) -> None:
    """For JSON that a command parses whole, which may be a series of lists and objects."""
    if len(text) <= MAX_FILE_VALUES:
        return
    if count_values(text.encode(errors="surrogatepass"), MAX_FILE_VALUES) > MAX_FILE_VALUES:
        raise LimitExceeded(f"{what} holds at most {MAX_FILE_VALUES:,} JSON values and keys")


def _marks_of(document: bytes) -> bytes:
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    return unescaped.translate(None, _ALL_BUT_MARKS_AND_QUOTES)


def _count_values(marks: bytes, enough: int) -> int:
    count, in_text = 1, 0
    for start in range(0, len(marks), _PIECE_BYTES):
        between_quotes = marks[start : start + _PIECE_BYTES].split(b'"')
        count += sum(map(len, between_quotes[in_text::2]))
        if count > enough:
            break
        in_text = (in_text + len(between_quotes) - 1) % 2
    return count


def check_parts(shape: type[Message], data: bytes) -> None:
    """Raises DecodeError where it cannot count, so that nothing uncounted gets to the parser."""
    most = MAX_OTLP_MESSAGES if shape.__name__ == "ExportTraceServiceRequest" else MAX_MESSAGES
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
        tag, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
        if tag & 7 not in (_VARINT, _SIZED):
            at += _FIXED_BYTES[tag & 7]
            continue
        number, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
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


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for place in range(10):
        number |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return number, at + place + 1
    raise DecodeError("a number is too long")
