"""Whether a span's field has a piece of a text from the same run.

Tracing records what a prompt was put together from, and cuts long values short. Such a field holds
no whole value, so `Sought` passes it over. In another run, the same words would be chance.
"""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator

from fednode.graph.fields.copies import readings
from fednode.v1 import node_pb2 as pb

_BLOCK = 8
# Any piece of twice that length covers a whole block. A long one is sought a window at a time.
_SHORTEST, _WINDOW = 2 * _BLOCK, 48
# Names and ids have no spaces, and stand in every record. Some scripts have none either.
_PROSE = re.compile(rb"\w \w|[\x80-\xff]")
_CUT = re.compile(r"\.\.\.|…".encode())
# Too short to be sought everywhere, but all that was said: a PIN, or a tool's one number.
_SHORT_MESSAGE = re.compile(
    rb"""(?:\A|\b(?:content|text|response|input|output|query|result)["']?[:=] ?)"""
    rb"""(?:["']([^"']{1,5})["']|(-?[0-9][0-9.]{0,4})(?![0-9.]))"""
)
# A tool's arguments or result, whose single values may all be too short.
_FLAT_OBJECT = re.compile(rb"\{[^{}]++\}")
# In one run, what has a call's id repeats that call, however short its values and its id.
_CALL_ID = re.compile(
    rb"""\b(?:id|(?:tool_)?call_id|tool_use_id|tool(?:Call|Use)Id)["']?[:=] ?["']([^"']{6,})["']"""
)


class Excerpts:
    def __init__(self) -> None:
        self._values: dict[str, set[bytes]] = defaultdict(set)
        self._texts: dict[str, _RunText] = {}

    def add(self, run: str, field: pb.Field) -> None:
        """All are added before the first is sought."""
        self._values[run].add(field.value)

    def held_by(self, run: str, field: pb.Field) -> bool:
        if run not in self._values:
            return False
        if run not in self._texts:
            self._texts[run] = _RunText(map(_unescaped, self._values[run]))
        return self._texts[run].shows_in(_unescaped(field.value))


class _RunText:
    def __init__(self, values: Iterable[bytes]) -> None:
        pieces: set[bytes] = set()
        self._short: set[bytes] = set()
        self._objects: set[bytes] = set()
        self._calls: set[bytes] = set()
        for value in values:
            self._calls.update(_CALL_ID.findall(value))
            pieces.update(_prose_in(value))
            self._short.update(_short_messages_in(value))
            self._objects.update(_FLAT_OBJECT.findall(value.replace(b" ", b"")))
        self._text = text = b'"'.join(pieces)
        self._places = [array("Q") for _ in range(len(text) // (4 * _BLOCK) + 1)]
        for at in range(0, len(text), _BLOCK):
            self._places_of(text, at).append(at)

    def shows_in(self, value: bytes) -> bool:
        if value.replace(b" ", b"") in self._objects:
            return True
        if not self._calls.isdisjoint(_CALL_ID.findall(value)):
            return True
        return not self._short.isdisjoint(_short_messages_in(value)) or any(
            self._has(piece[at : at + _WINDOW])
            for piece in _prose_in(value)
            for at in range(0, max(1, len(piece) - _WINDOW + 1), _WINDOW)
        )

    def _has(self, window: bytes) -> bool:
        """However it lies across the text's blocks, only the places of its rarest are tried."""
        for offset in range(_BLOCK):
            starts = range(offset, len(window) - _BLOCK + 1, _BLOCK)
            start = min(starts, key=lambda at: len(self._places_of(window, at)))
            places = self._places_of(window, start)
            if any(self._text.startswith(window, at - start) for at in places if at >= start):
                return True
        return False

    def _places_of(self, text: bytes, at: int) -> array[int]:
        """Where the block at that place may stand. A list for each block would take far more."""
        return self._places[hash(text[at : at + _BLOCK]) % len(self._places)]


def _unescaped(stored: bytes) -> bytes:
    *_, plainest = readings(stored)
    return plainest


def _prose_in(value: bytes) -> Iterator[bytes]:
    """What stands between quotes, so that JSON need not be whole."""
    pieces = map(bytes.strip, _CUT.sub(b'"', value).split(b'"'))
    return (piece for piece in pieces if len(piece) >= _SHORTEST and _PROSE.search(piece))


def _short_messages_in(value: bytes) -> Iterator[bytes]:
    return (text or number for text, number in _SHORT_MESSAGE.findall(value))
