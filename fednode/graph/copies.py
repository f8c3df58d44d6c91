"""Whether a field holds one of some values: whole or inside text, escaped or not."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fednode.graph.density import has_too_many_values
from fednode.graph.escapes import APART, TOGETHER, readings, utf8
from fednode.graph.needles import Needles
from fednode.graph.values import BYTES
from fednode.v1 import node_pb2 as pb

# Shorter values turn up everywhere by chance.
SHORTEST_SOUGHT = 6

_NUMERIC = re.compile(rb"[-0-9][-0-9.]{%d,}+" % (SHORTEST_SOUGHT - 1))
_NUMBER = re.compile(rb"-?[0-9]++(?:\.[0-9]++)?")
# An escape that the text after a value could complete.
_OPEN_ESCAPE = re.compile(rb"(?:\\(?:[uUx][0-9a-fA-F]*)?|%[0-9a-fA-F]?|&#?\w*)\Z")
_LONGEST_ESCAPE = 34
# As a program names a key: `content`, `addressLine2`, `Content-Type`, `first name`.
_NAME = re.compile(r"[A-Za-z_$@][A-Za-z0-9_.:/-]*+(?: [a-z]++)*+")
_MOST_DIGITS_IN_NAME = 3
_JSON_START = re.compile(rb"\s*+[\[{]")


class Sought:
    """Takes decoded values. Of a list or a dict it seeks each leaf, and the whole.

    A key that looks like data is a leaf, and text that is JSON has leaves too. A number is found
    inside a longer one only with `in_digits`.
    """

    def __init__(self, values: Iterable[object]) -> None:
        self._numbers: set[bytes] = set()
        self._escapes: tuple[re.Pattern[bytes], ...] = TOGETHER
        texts: set[bytes] = set()
        for value in values:
            for part, is_number in _parts(value):
                if is_number:
                    self._numbers.update(_spellings(part)[-1:])
                else:
                    texts.add(part)
        self._needles = Needles(form for text in texts for form in self._forms(text))
        self._digits = Needles(one for one in self._numbers if len(one) >= SHORTEST_SOUGHT)

    def __bool__(self) -> bool:
        return bool(self._needles or self._numbers)

    def held_by(self, field: pb.Field, *, in_digits: bool = False) -> bool:
        if field.commitment or not self:
            return False
        stored = field.value
        if field.encoding != BYTES and stored.startswith(b'"'):
            # Any other JSON is searched as it is stored, which covers its keys and numbers.
            with suppress(ValueError):
                stored = utf8(json.loads(stored.decode())) if b"\\" in stored else stored[1:-1]
        return self._in(stored, in_digits)

    def in_text(self, text: str, *, in_digits: bool = False) -> bool:
        return bool(self) and self._in(utf8(text), in_digits)

    def _in(self, text: bytes, in_digits: bool) -> bool:
        return len(text) >= SHORTEST_SOUGHT and any(
            self._needles.occur_in(reading)
            or (in_digits and self._digits.occur_in(reading))
            or self._has_number(reading)
            for reading in readings(text, self._escapes)
        )

    def _has_number(self, text: bytes) -> bool:
        return bool(self._numbers) and any(
            not self._numbers.isdisjoint(_spellings(number))
            for stretch in _NUMERIC.finditer(text)
            for number in _NUMBER.findall(stretch[0])
        )

    def _forms(self, text: bytes) -> list[bytes]:
        """Unescaping a field also unescapes what only looks like an escape in the value."""
        forms = list(readings(text))
        if any(
            len(form) < SHORTEST_SOUGHT or _OPEN_ESCAPE.search(form[-_LONGEST_ESCAPE:])
            for form in forms
        ):
            self._escapes = APART
        return [form for form in forms if len(form) >= SHORTEST_SOUGHT]


def is_worth_seeking(value: object) -> bool:
    return any(_parts(value))


def numbers_in(value: object) -> list[object]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, int | float)]


def is_data(key: str) -> bool:
    """Such as an account number, an address or a person's name. Other keys are in every record."""
    return not _NAME.fullmatch(key) or sum(map(str.isdigit, key)) > _MOST_DIGITS_IN_NAME


def json_in(text: bytes) -> object:
    """The list or the dict that the text is, or None."""
    if _JSON_START.match(text) and not has_too_many_values([text]):
        with suppress(ValueError, RecursionError):
            return json.loads(text, object_pairs_hook=_with_repeats)
    return None


def _with_repeats(pairs: list[tuple[str, object]]) -> object:
    merged = dict(pairs)
    return merged if len(merged) == len(pairs) else [dict([pair]) for pair in pairs]


def _parts(value: object) -> Iterator[tuple[bytes, bool]]:
    """Each text that gives the value away, and whether it is a number."""
    found = False
    for leaf in _leaves(value):
        if isinstance(leaf, bytes | bytearray | memoryview):
            text, is_number = bytes(leaf), False
        elif isinstance(leaf, str):
            text, is_number = utf8(leaf), False
        else:
            text = repr(leaf).encode()
            is_number = _NUMBER.fullmatch(text) is not None
        if len(text) >= SHORTEST_SOUGHT:
            found = True
            yield text, is_number
    # Whatever holds the whole holds its leaves, so the whole matters only if they are all short.
    if not found and isinstance(value, dict | list | tuple):
        compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr)
        if len(utf8(compact)) >= SHORTEST_SOUGHT:
            spaced = json.dumps(value, ensure_ascii=False, default=repr)
            yield from ((utf8(whole), False) for whole in (compact, spaced, repr(value)))


def _leaves(value: object) -> Iterator[object]:
    pending = [value]
    while pending:
        one = pending.pop()
        if isinstance(one, dict):
            pending += one.values()
            yield from (key for key in one if isinstance(key, str) and is_data(key))
        elif isinstance(one, list | tuple):
            pending += one
        else:
            yield one
            if isinstance(one, str | bytes):
                parsed = json_in(utf8(one) if isinstance(one, str) else one)
                pending += [parsed] if parsed else []


def _spellings(number: bytes) -> list[bytes]:
    """With its sign and then without, where long enough. Zeros that end a fraction are dropped."""
    return [
        one.rstrip(b"0").rstrip(b".") if b"." in one else one
        for one in (number, number.removeprefix(b"-"))
        if len(one) >= SHORTEST_SOUGHT
    ]
