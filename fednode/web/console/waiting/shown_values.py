"""A field's value as an approver reads it.

Invariant: two values that differ are drawn differently, unless one says that it is cut.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import groupby
from typing import Any, NamedTuple

from fednode.graph.fields.json_forms import DECIMAL_MARK, DIGEST_PREFIX
from fednode.graph.fields.values import BYTES, REPR
from fednode.v1 import node_pb2 as pb

# Deeper parts are written as JSON, or a phone would have no room left for them.
_MOST_LEVELS = 4
# Past this, an exponent is easier to read than its zeros.
_MOST_EXPONENT = 40
_TEXT, _START_OF_TEXT = "text", "the start of a long text"
_SECRET = re.compile(re.escape(DIGEST_PREFIX) + "([0-9a-f]{32,128})")
# Python calls these printable, but they leave no ink: fillers, selectors and the blank Braille.
_INKLESS = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)
_SPACE_NAMES = {" ": "space", "\t": "tab", "\r": "return", "\n": "line break"}
# More accents than this on one letter could cover its neighbours.
_MOST_ACCENTS = 2
_ALIKE_ALPHABETS = ("CYRILLIC", "GREEK", "ARMENIAN", "CHEROKEE", "FULLWIDTH", "MATHEMATICAL")


class TextPiece(NamedTuple):
    # Its class in the page: "" for plain text, or spelled, break, odd, digits or secret.
    style: str
    text: str


@dataclass(frozen=True)
class ShownValue:
    # In words, as in "text" or "a list of 3".
    sort: str
    pieces: list[TextPiece] = field(default_factory=list)
    # A list's, with no names, or a record's.
    parts: list[tuple[list[TextPiece] | None, ShownValue]] = field(default_factory=list)
    is_cut: bool = False

    @property
    def is_text(self) -> bool:
        return self.sort in (_TEXT, _START_OF_TEXT)

    @property
    def mixes_alphabets(self) -> bool:
        return any(piece.style == "odd" for piece in self.pieces)


class _StoredNumber(NamedTuple):
    digits: str


def shown_value(stored: pb.Field, most_bytes: int) -> ShownValue:
    """A longer value is cut, and never parsed."""
    if stored.commitment:
        return ShownValue("erased")
    data = stored.value
    is_cut = len(data) > most_bytes
    if stored.encoding == BYTES:
        digits = [TextPiece("", data[:most_bytes].hex(" "))]
        return ShownValue(f"bytes ({len(data):,}), in hexadecimal", digits, is_cut=is_cut)
    if is_cut and stored.encoding != REPR and data.startswith(b'"'):
        return ShownValue(_START_OF_TEXT, pieces_of(_text_in(data[:most_bytes])), is_cut=True)
    if is_cut:
        start = pieces_of(data[:most_bytes].decode(errors="ignore"))
        return ShownValue(f"the start of {len(data):,} bytes of JSON", start, is_cut=True)
    value = json.loads(data, parse_int=_number, parse_float=_number, parse_constant=_number)
    if stored.encoding == REPR:
        return ShownValue("a description of a value that could not be stored", pieces_of(value))
    return _shown(value, _MOST_LEVELS)


def _text_in(start: bytes) -> str:
    """Of a JSON string, which may be cut inside a character or an escape."""
    whole = re.match(r'"(?:[^"\\]|\\u.{4}|\\[^u])*', start.decode(errors="ignore"))
    return str(json.loads(f'{whole[0]}"', strict=False)) if whole else ""


def _number(text: str) -> _StoredNumber:
    digits = text.removesuffix(DECIMAL_MARK)
    exponent = re.search(r"[eE][-+]?(\d{1,3})$", digits)
    if exponent and int(exponent[1]) <= _MOST_EXPONENT:
        digits = f"{Decimal(digits):f}"
        # Or it would look like an integer.
        digits += "" if "." in digits else ".0"
    return _StoredNumber(digits)


def _shown(value: Any, levels: int) -> ShownValue:
    if isinstance(value, _StoredNumber):
        return ShownValue("number", _grouped(value.digits))
    if isinstance(value, str):
        if secret := _SECRET.fullmatch(value):
            return ShownValue("a secret: only its digest is kept", [TextPiece("secret", secret[1])])
        return ShownValue(_TEXT, pieces_of(value))
    if not isinstance(value, list | dict):
        sort = "no value" if value is None else "yes or no"
        return ShownValue(sort, [TextPiece("", json.dumps(value))])
    sort = f"a {'list' if isinstance(value, list) else 'record'} of {len(value):,}"
    if not levels:
        return ShownValue(f"{sort}, as JSON", pieces_of(_as_json(value)))
    if isinstance(value, list):
        return ShownValue(sort, parts=[(None, _shown(one, levels - 1)) for one in value])
    return ShownValue(sort, parts=[(pieces_of(k), _shown(v, levels - 1)) for k, v in value.items()])


def _as_json(value: Any) -> str:
    if isinstance(value, _StoredNumber):
        return value.digits
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(k)}: {_as_json(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _grouped(number: str) -> list[TextPiece]:
    """The page leaves a gap between thousands, and adds no character."""
    whole = len(re.split(r"[^-0-9]", number)[0])
    first = (whole - number.startswith("-") - 1) % 3 + 1 + number.startswith("-")
    starts = [*range(first, whole, 3)]
    ends = [*starts, len(number)]
    return [TextPiece("digits", number[a:b]) for a, b in zip([0, *starts], ends, strict=True)]


def pieces_of(text: str) -> list[TextPiece]:
    """All that could not be seen, or counted by eye, is spelled out in a style that no text has."""
    pieces = []
    for style, alike in groupby(_pieces(text), key=lambda piece: piece.style):
        if style in ("", "odd"):
            pieces.append(TextPiece(style, "".join(piece.text for piece in alike)))
        else:
            pieces += alike
    return pieces


def _pieces(text: str) -> Iterator[TextPiece]:
    odd, accents = _look_alikes(text), 0
    for found in re.finditer(rf"{_SECRET.pattern}|(.)\2*", text, re.DOTALL):
        run, char = found[0], found[2]
        if char is None:
            yield TextPiece("spelled", "digest of a secret")
            yield TextPiece("secret", found[1])
            continue
        accents = accents + len(run) if unicodedata.category(char) in ("Mn", "Me") else 0
        if char == " ":
            beside = text[found.start() - 1 : found.start()], text[found.end() : found.end() + 1]
            is_plain = len(run) == 1 and all(one.strip() for one in beside)
        else:
            is_plain = char.isprintable() and not _INKLESS.match(char) and accents <= _MOST_ACCENTS
        if is_plain:
            yield TextPiece("odd" if found.start() in odd else "", run)
        else:
            name = _SPACE_NAMES.get(char, f"U+{ord(char):04X}")
            style = "break" if char == "\n" else "spelled"
            yield TextPiece(style, name if len(run) == 1 else f"{name} \u00d7 {len(run):,}")


def _look_alikes(text: str) -> set[int]:
    """The places of another alphabet's letters in a word that also has ASCII ones."""
    words = () if text.isascii() else re.finditer(r"\w+", text)
    return {
        at
        for word in words
        if re.search("[A-Za-z0-9]", word[0])
        for at in range(*word.span())
        if unicodedata.name(text[at], "").startswith(_ALIKE_ALPHABETS)
    }
