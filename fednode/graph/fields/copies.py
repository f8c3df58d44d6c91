"""Whether a field has a copy of one of some values: whole or inside text, escaped or not.

`Sought` takes the values apart into byte strings. `readings` undoes a text's escapes, as JSON,
`repr`, a URL or HTML makes them, and `Needles` searches each reading.
"""

from __future__ import annotations

import json
import math
import re
import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from html.entities import html5
from itertools import chain

from fednode.graph.fields.identifiers import PackedIdentifiers, identifiers_in
from fednode.graph.fields.values import BYTES
from fednode.graph.fields.vocabulary import (
    is_data,
    is_format,
    is_providers_id,
    is_tracers,
    is_word,
    mentions_providers_id,
)
from fednode.graph.limits.json_values import has_too_many_values
from fednode.v1 import node_pb2 as pb

# Shorter values turn up everywhere by chance.
SHORTEST_SOUGHT = 6

_NUMERIC = re.compile(rb"[-0-9][-0-9.]{%d,}+" % (SHORTEST_SOUGHT - 1))
_NUMBER = re.compile(rb"-?[0-9]++(?:\.[0-9]++)?")
# Another program's spelling of a number is stored as written. A reading has a space for `+`.
_WITH_EXPONENT = re.compile(rb"[0-9](?<![\w.].)[0-9]*+(?:\.[0-9]++)?[eE][-+ ]?[0-9]++(?!\w)")
# An escape that the text after a value could complete.
_OPEN_ESCAPE = re.compile(rb"(?:\\(?:[uUx][0-9a-fA-F]*)?|%[0-9a-fA-F]?|&#?\w*)\Z")
_LONGEST_ESCAPE = 34
_PLAIN_WORD = re.compile(rb"[a-z_]++")
# A field's name is in every header that has the field.
_FIELD_READ = re.compile(rb"(?<![\w./@-])fields\.[a-z_]++(?![\w@-])")
_UUID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Any more are packed, since a needle takes some 500 bytes.
_MOST_IDENTIFIERS = 50_000

# A text that gives a value away, and whether it is a number.
_Part = tuple[bytes, bool]
_JSON_START = re.compile(rb"\s*+[\[{]")


_LEVELS = 6

# A run of escapes is one match, which is faster and keeps a surrogate pair together.
_BACKSLASH = (
    rb"\\(?:u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*+|x[0-9a-fA-F]{2}(?:\\x[0-9a-fA-F]{2})*+"
    rb"""|U[0-9a-fA-F]{8}|[\\/"'bfnrt])"""
)
_PERCENT = rb"%[0-9a-fA-F]{2}(?:%[0-9a-fA-F]{2})*+"
_ENTITY = rb"&(?:#[0-9]{1,8}|#[xX][0-9a-fA-F]{1,8}|[a-zA-Z][a-zA-Z0-9]{1,31});"

TOGETHER = (re.compile(b"|".join((_BACKSLASH, _PERCENT, _ENTITY))),)
# Slower, but it never undoes one kind of escape too early for the sake of another.
APART = tuple(map(re.compile, (_BACKSLASH, _PERCENT, _ENTITY)))

_HIGH_BYTE = re.compile(rb"\\x[89a-fA-F][0-9a-fA-F]")
_SIMPLE = {
    b"\\%c" % name: b"%c" % meant
    for name, meant in zip(b"\\/\"'bfnrt", b"\\/\"'\b\f\n\r\t", strict=True)
}


# So few are found sooner one by one.
_FEW = 8
# The automaton holds only each needle's head, and the more needles the shorter the heads.
_AUTOMATON_BYTES = 2**21
_SHORTEST_HEAD, _LONGEST_HEAD = 6, 32
# The library lists every match of what it is given, so it is given this much at a time.
_WINDOW = 2**16
# What comparing at one place costs, counted in bytes scanned.
_COMPARISON = 1000


class Sought:
    """Takes decoded values. Of a list or a dict it seeks each leaf, and the whole.

    A key that looks like data is a leaf, and text that is JSON has leaves too. Of a text it also
    seeks the identifiers. A number is found inside a longer one only with `in_digits`.
    `runs` are those that the values lie in.
    """

    def __init__(
        self,
        values: Iterable[object] = (),
        *,
        parts: Iterable[_Part] = (),
        runs: Iterable[str] = (),
    ) -> None:
        self._numbers: set[bytes] = set()
        self._doubles: set[float] = set()
        self._escapes: tuple[re.Pattern[bytes], ...] = TOGETHER
        self._packed = PackedIdentifiers()
        texts: set[bytes] = set()
        for part, is_number in chain(parts, chain.from_iterable(map(_parts, values))):
            if is_number or _WITH_EXPONENT.fullmatch(part.removeprefix(b"-")):
                self._doubles.add(abs(float(part)))
            if is_number:
                self._numbers.update(_spellings(part)[-1:])
            else:
                texts.add(part)
        self._doubles -= {0.0, math.inf}
        texts |= self._identifiers(texts, runs)
        words = {one for one in texts if _PLAIN_WORD.fullmatch(one)}
        self._words = Needles(words)
        self._needles = Needles(form for text in texts - words for form in self._forms(text))
        self._digits = Needles(one for one in self._numbers if len(one) >= SHORTEST_SOUGHT)

    def __bool__(self) -> bool:
        return bool(self._needles or self._words or self._numbers)

    def held_by(self, field: pb.Field, *, in_digits: bool = False, is_rule: bool = False) -> bool:
        if field.commitment or not self:
            return False
        stored = field.value
        if field.encoding != BYTES and stored.startswith(b'"'):
            # Any other JSON is searched as it is stored, which covers its keys and numbers.
            with suppress(ValueError):
                stored = utf8(json.loads(stored.decode())) if b"\\" in stored else stored[1:-1]
        return self._in(stored, in_digits, is_rule)

    def in_text(self, text: str, *, in_digits: bool = False) -> bool:
        return bool(self) and self._in(utf8(text), in_digits, is_rule=False)

    def _identifiers(self, texts: Iterable[bytes], runs: Iterable[str]) -> set[bytes]:
        # A session's id names its run, and stands in the paths of its files.
        own = {one for run in runs for one in _UUID.findall(utf8(run))}
        found: set[bytes] = set()
        for text in texts:
            for one in identifiers_in(_plainest(text)):
                if one in own or one in found or is_word(one.decode(errors="replace")):
                    continue
                if len(found) < _MOST_IDENTIFIERS:
                    found.add(one)
                else:
                    self._packed.add(one.replace(b"+", b" "))
        return found

    def _in(self, text: bytes, in_digits: bool, is_rule: bool) -> bool:
        return len(text) >= SHORTEST_SOUGHT and any(
            self._needles.occur_in(reading)
            or self._words.occur_in(_FIELD_READ.sub(b" ", reading) if is_rule else reading)
            or (in_digits and self._digits.occur_in(reading))
            or self._has_number(reading)
            or self._has_double(reading)
            or self._packed.occur_in(reading)
            for reading in readings(text, self._escapes)
        )

    def _has_number(self, text: bytes) -> bool:
        return bool(self._numbers) and any(
            not self._numbers.isdisjoint(_spellings(number))
            for stretch in _NUMERIC.finditer(text)
            for number in _NUMBER.findall(stretch[0])
        )

    def _has_double(self, text: bytes) -> bool:
        return bool(self._doubles) and any(
            float(number[0].replace(b" ", b"")) in self._doubles
            for number in _WITH_EXPONENT.finditer(text)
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


class SoughtByName:
    """The values of several names. It can tell whose value a field holds."""

    def __init__(
        self, values: Iterable[tuple[str, object]], runs: Collection[str], *, with_ids: bool = True
    ) -> None:
        """`runs` may fill up as `values` are read. `with_ids` is as for `leaves`."""
        self._parts: dict[str, set[_Part]] = defaultdict(set)
        for name, value in values:
            self._parts[name].update(_parts(value, with_ids=with_ids))
        self._runs = runs
        self.all = Sought(parts=chain(*self._parts.values()), runs=runs)
        self._each = dict.fromkeys(self._parts, self.all) if len(self._parts) == 1 else {}

    def names_in(self, rule: pb.Field) -> list[str]:
        return self._names(lambda sought: sought.held_by(rule, is_rule=True))

    def names_in_text(self, text: str, *, in_digits: bool = False) -> list[str]:
        return self._names(lambda sought: sought.in_text(text, in_digits=in_digits))

    def _names(self, is_held: Callable[[Sought], bool]) -> list[str]:
        if not is_held(self.all):
            return []
        for name in self._parts.keys() - self._each.keys():
            self._each[name] = Sought(parts=self._parts[name], runs=self._runs)
        return sorted(name for name, one in self._each.items() if is_held(one))


def is_worth_seeking(value: object) -> bool:
    return any(_parts(value))


def numbers_in(value: object) -> list[object]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, int | float)]


def json_in(text: bytes) -> object:
    """The list or the dict that the text is, or None."""
    if _JSON_START.match(text) and not has_too_many_values([text]):
        with suppress(ValueError, RecursionError):
            return json.loads(text, object_pairs_hook=_with_repeats)
    return None


def _with_repeats(pairs: list[tuple[str, object]]) -> object:
    merged = dict(pairs)
    return merged if len(merged) == len(pairs) else [dict([pair]) for pair in pairs]


def _parts(value: object, *, with_ids: bool = True) -> Iterator[_Part]:
    found = has_data = False
    for leaf in leaves(value, with_ids=with_ids):
        if isinstance(leaf, bytes | bytearray | memoryview):
            text, is_number = _trimmed(bytes(leaf)), False
        elif isinstance(leaf, str):
            text, is_number = _trimmed(utf8(leaf)), False
        else:
            text = repr(leaf).encode()
            is_number = _NUMBER.fullmatch(text) is not None
        has_data |= leaf is not None and bool(text)
        if len(text) >= SHORTEST_SOUGHT:
            found = True
            yield text, is_number
    if isinstance(value, dict) and is_tracers(value):
        return
    if not (found or with_ids):
        # If any id was left out, the whole would bring it back.
        found = len([*leaves(value)]) > len([*leaves(value, with_ids=False)])
    # Whatever holds the whole holds its leaves, so the whole matters only if they are all short.
    if has_data and not found and isinstance(value, dict | list | tuple):
        compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr)
        if len(utf8(compact)) >= SHORTEST_SOUGHT:
            spaced = json.dumps(value, ensure_ascii=False, default=repr)
            yield from ((utf8(whole), False) for whole in (compact, spaced, repr(value)))


def _trimmed(text: bytes) -> bytes:
    """Empty if it says nothing. It keeps its spaces if it would be too short without them."""
    bare = text.strip()
    if not bare or is_word(bare[:100].decode(errors="replace")):
        return b""
    return bare if len(bare) >= SHORTEST_SOUGHT else text


def leaves(value: object, *, with_ids: bool = True) -> Iterator[object]:
    """Without those that only make up the format of a list or a dict.

    Providers' ids of calls and messages are among them only `with_ids`.
    """
    pending = [value]
    while pending:
        one = pending.pop()
        if isinstance(one, dict):
            pending += (
                inner
                for key, inner in one.items()
                if not is_format(one, key) and (with_ids or not is_providers_id(one, key))
            )
            yield from (key for key in one if isinstance(key, str) and is_data(key))
        elif isinstance(one, list | tuple):
            pending += one
        elif one is value or not (isinstance(one, str) and is_word(one)):
            text = utf8(one) if isinstance(one, str) else one if isinstance(one, bytes) else b""
            if parsed := json_in(text):
                pending.append(parsed)
            # The text's identifiers would bring the ids back.
            if with_ids or not (parsed and mentions_providers_id(text)):
                yield one


def _plainest(text: bytes) -> bytes:
    """An escaped line break would otherwise lend its `n` to the word after it."""
    for _ in range(_LEVELS):
        if (plain := next(_unescaped(text, TOGETHER), text)) == text:
            break
        text = plain
    return text


def _spellings(number: bytes) -> list[bytes]:
    """With its sign and then without, where long enough. Zeros that end a fraction are dropped."""
    return [
        one.rstrip(b"0").rstrip(b".") if b"." in one else one
        for one in (number, number.removeprefix(b"-"))
        if len(one) >= SHORTEST_SOUGHT
    ]


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def readings(text: bytes, escapes: Sequence[re.Pattern[bytes]] = TOGETHER) -> Iterator[bytes]:
    """The text, then what each level of unescaping leaves. A `+` is a space in all of them."""
    level = [text]
    yield text.replace(b"+", b" ")
    for _ in range(_LEVELS):
        # A dict, since two kinds undone in either order mostly give the same text.
        following: dict[bytes, None] = {}
        for one in level:
            for plain in _unescaped(one, escapes):
                if plain != one and plain not in following:
                    following[plain] = None
                    yield plain.replace(b"+", b" ")
        if not following:
            return
        level = list(following)


def _unescaped(text: bytes, escapes: Sequence[re.Pattern[bytes]]) -> Iterator[bytes]:
    if b"\\" not in text and b"%" not in text and b"&" not in text:
        return
    # `\xe9` is a byte in the repr of bytes, and a character in that of a string.
    meanings: list[Callable[[re.Match[bytes]], bytes]] = [_meaning]
    if _HIGH_BYTE.search(text):
        meanings.append(_meaning_in_string)
    yield from (escape.sub(meaning, text) for escape in escapes for meaning in meanings)


def _meaning(match: re.Match[bytes]) -> bytes:
    if simple := _SIMPLE.get(match[0]):
        return simple
    escape = match[0].decode()
    if escape[0] == "%":
        return bytes.fromhex(escape.replace("%", ""))
    if escape.startswith("\\x"):
        return bytes.fromhex(escape.replace("\\x", ""))
    if escape.startswith("\\u"):
        return utf8(bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", "surrogatepass"))
    if escape.startswith("\\U"):
        code = int(escape[2:], 16)
    elif escape.startswith("&#"):
        code = int(escape[3:-1], 16) if escape[2] in "xX" else int(escape[2:-1])
    else:
        return utf8(html5.get(escape[1:], escape))
    return utf8(chr(code)) if code <= sys.maxunicode else match[0]


def _meaning_in_string(match: re.Match[bytes]) -> bytes:
    meant = _meaning(match)
    return utf8(meant.decode("latin-1")) if match[0].startswith(b"\\x") else meant


class Needles:
    """Whether any of very many byte strings, of any length, occurs in a text."""

    def __init__(self, needles: Iterable[bytes]) -> None:
        # A needle that starts with another adds nothing. Without those, only one can fit a place.
        self._needles: list[bytes] = []
        for needle in sorted(needles):
            if not self._needles or not needle.startswith(self._needles[-1]):
                self._needles.append(needle)
        if len(self._needles) <= _FEW:
            return
        from ahocorasick_rs import BytesAhoCorasick, Implementation

        share = _AUTOMATON_BYTES // len(self._needles)
        self._head = max(_SHORTEST_HEAD, min(_LONGEST_HEAD, share))
        by_head = defaultdict(list)
        for needle in self._needles:
            by_head[needle[: self._head]].append(needle)
        self._groups = [(group, max(map(len, group))) for group in by_head.values()]
        self._automaton = BytesAhoCorasick(by_head, implementation=Implementation.ContiguousNFA)

    def __bool__(self) -> bool:
        return bool(self._needles)

    def occur_in(self, text: bytes) -> bool:
        if len(self._needles) <= _FEW:
            return any(needle in text for needle in self._needles)
        spent: Counter[int] = Counter()
        absent: set[int] = set()
        for number, start in self._heads_in(text, absent):
            group, longest = self._groups[number]
            there = text[start : start + longest]
            if there.startswith(group[bisect_right(group, there) - 1]):
                return True
            # A text that repeats a head would otherwise take quadratic time.
            spent[number] += len(there) + _COMPARISON
            if spent[number] > len(text) * len(group):
                if any(needle in text for needle in group):
                    return True
                absent.add(number)
        return False

    def _heads_in(self, text: bytes, absent: set[int]) -> Iterator[tuple[int, int]]:
        for offset in range(0, len(text), _WINDOW):
            window = text[offset : offset + _WINDOW + self._head]
            for number, start, _ in self._automaton.find_matches_as_indexes(window, True):
                if number not in absent:
                    yield number, offset + start
