"""Protobuf parsing on which all parsers agree."""

from __future__ import annotations

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from fednode.errors import LimitExceeded, Malformed
from fednode.files import memory_error
from fednode.graph.limits import check_parts, note_want_of_memory

M = TypeVar("M", bound=Message)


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
