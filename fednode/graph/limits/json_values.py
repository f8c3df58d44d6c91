"""Counts the values in JSON without parsing it.

A value of two bytes can take two hundred once parsed, so a limit on bytes does not bound memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from fednode.errors import LimitExceeded

# 64 MiB of doubles at full precision have fewer.
MAX_JSON_VALUES = 4_000_000
# The fullest proposal has fewer, with its parents.
MAX_FILE_VALUES = 6_000_000

# One of these comes before each key, and each value but the outermost.
_MARKS = b",:[{"
_ALL_BUT_MARKS_AND_QUOTES = bytes(set(range(256)) - set(_MARKS + b'"'))
_PIECE_BYTES = 2**18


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
