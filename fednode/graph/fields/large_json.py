"""Checks that a large field is JSON which a node may hold, with little of it parsed at a time.

The text is cut before commas. Each piece is given the brackets that are open around it, and goes
to the ordinary parser, so the two cannot disagree.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from fednode.errors import UnencodableField
from fednode.graph.fields.json_forms import MAX_NESTING, TOO_DEEP
from fednode.graph.fields.values import BYTES, JSON, check_encoded, checked_value
from fednode.graph.limits.meter import check_time
from fednode.v1 import node_pb2 as pb

_PIECE_BYTES = 2**18
_TO_COMMA = re.compile(rb'(?:[^",]++|"[^"]*+")*+(?=,)')
_TEXT = re.compile(rb'"[^"]*+"')
# Short printable ASCII with no escape, which the parser need not be asked about.
_PLAIN_TEXT = re.compile(rb'"[ !#-\[\]-~]{0,1024}+"')
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_LIST, _OBJECT = b"[{"
_CLOSING = bytes.maketrans(b"[{", b"]}")
_BUCKETS = 1024


def check_in_pieces(fields: Iterable[pb.Field]) -> None:
    """It accepts and refuses what `check_encoded` does."""
    for field in fields:
        if field.encoding == BYTES:
            continue
        if len(value := field.value) <= _PIECE_BYTES:
            if field.encoding != JSON or not _PLAIN_TEXT.fullmatch(value):
                check_encoded([field])
            continue
        try:
            _check(field, value)
        except ValueError as error:
            raise UnencodableField(f"field {field.name!r} cannot be stored: {error}") from None


def _check(field: pb.Field, value: bytes) -> None:
    # Keys that stand for the members before and after a piece. No author can guess them.
    before, after = os.urandom(16).hex(), os.urandom(16).hex()
    opening = {_LIST: b"[", _OBJECT: f'{{"{before}":'.encode()}
    last = {_LIST: b",0", _OBJECT: f',"{after}":0'.encode()}
    # With no escapes, each quote starts or ends a string.
    plain = value.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    was_open = b""
    keys: list[_Keys] = []
    for start, end in _cuts(plain):
        check_time()
        is_open, kept = _open_after(was_open, plain[start:end])
        if bool(is_open) != (end < len(plain)):
            raise ValueError("it is not valid JSON")
        head = b"".join(opening[one] for one in was_open) + b"0" * bool(was_open)
        tail = last[is_open[-1]] + is_open[::-1].translate(_CLOSING) if is_open else b""
        text = b"".join((head, memoryview(value)[start:end], tail))
        piece = checked_value(pb.Field(name=field.name, encoding=field.encoding, value=text))
        for its, part in zip(keys, _edge(piece, len(was_open), first=True), strict=True):
            its.add(part, (before, after))
        for its in keys[kept:]:
            its.check()
        del keys[kept:]
        for part in list(_edge(piece, len(is_open), first=False))[kept:]:
            keys.append(_Keys())
            keys[-1].add(part, (before, after))
        was_open = is_open


def _cuts(plain: bytes) -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(plain):
        at = start + _PIECE_BYTES
        if plain.count(b'"', start, at) % 2:
            at = plain.find(b'"', at) + 1 or len(plain)
        comma = _TO_COMMA.match(plain, at)
        end = comma.end() if comma else len(plain)
        yield start, end
        start = end


def _open_after(was_open: bytes, piece: bytes) -> tuple[bytes, int]:
    """The brackets that are open after it, and how many of the earlier ones it never closed."""
    _check_few(piece.count(b'"'))
    brackets = _TEXT.sub(b"", piece).translate(None, _ALL_BUT_BRACKETS)
    _check_few(len(brackets))
    stack, kept = bytearray(was_open), len(was_open)
    for bracket in brackets.replace(b"[]", b"").replace(b"{}", b""):
        if bracket in (_LIST, _OBJECT):
            stack.append(bracket)
        else:
            # The parser refuses one that closes nothing, or the other sort.
            del stack[-1:]
            kept = min(kept, len(stack))
    return bytes(stack), kept


def _check_few(marks: int) -> None:
    """Between two commas and outside strings, JSON has only a few marks for each level."""
    if marks > _PIECE_BYTES + 8 * MAX_NESTING:
        raise ValueError(f"it is not valid JSON, or {TOO_DEEP}")


def _edge(part: Any, levels: int, *, first: bool) -> Iterator[Any]:
    """The lists and objects that hold a piece's first value, or its last, from the outermost."""
    for _ in range(levels):
        yield part
        members = part.values() if isinstance(part, dict) else part
        part = next(iter(members) if first else reversed(members))


class _Keys:
    """Those of an object that spans pieces, in no more room than their text."""

    def __init__(self) -> None:
        self._buckets: dict[int, bytearray] = defaultdict(bytearray)

    def add(self, part: object, stand_ins: tuple[str, str]) -> None:
        for key in part.keys() - stand_ins if isinstance(part, dict) else ():
            # UTF-8 never has the byte 0xFF.
            self._buckets[hash(key) % _BUCKETS] += key.encode(errors="surrogatepass") + b"\xff"

    def check(self) -> None:
        for bucket in self._buckets.values():
            keys = bytes(bucket).split(b"\xff")[:-1]
            if len(set(keys)) < len(keys):
                raise ValueError("it is not valid JSON, since a key appears twice")
