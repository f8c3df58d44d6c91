"""The parts of a text that identify something, and so are copied without the rest of it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

# Each pattern is bounded, or starts only where a run of its bytes does. So time is linear.
_EMAIL = re.compile(rb"(?<![\w.+-])[\w.+-]++@[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)++")
_NO_MAILBOX = re.compile(rb"(?:git|no-?reply)@.*|.*(?:@example\.(?:com|org|net)|[0-9]|@[0-9].*)")
_WORD = re.compile(rb"(?<![\w-])(?<![0-9]\.)[\w-]{8,}+")
# As a card, a phone or an account is written: `4111 1111 1111 1111`, `NL91 ABNA 0417 1643 00`.
_GROUPED = re.compile(
    rb"(?<![\w.:-])(?:[A-Z]{2}[0-9]{2}(?: [A-Z]{4})?+|[0-9]{1,5}+)(?: [0-9]{1,8}+(?![\w:-])){2,8}+"
)
# A password need not look like anything, so what it is assigned to tells.
_BEFORE_SECRET = re.compile(rb"key|token|secret|pass|pwd|://")
_ASSIGNED = re.compile(
    rb"""(?i:secret|password|passwd|(?<=api_)key)["']?+ ?+[=:] ?+["']([^\s"']{6,200}+)["']"""
    rb"""|(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|PWD)=([^\s"'&;]{6,200}+)"""
    rb"|(?i:key|token|secret|password|passwd|pass|pwd) ?+[=:] ?+"
    rb"(?=[^\s0-9]{0,199}+[0-9])([\w!@#$%^*+/-]{6,200}+)(?![\w.(\[])"
    rb"|://[\w.-]{0,64}+:([^\s/@]{6,200}+)@"
)
# A variable, a path or a stand-in.
_NO_SECRET = re.compile(rb"[$<{%/~*.].*|[A-Z]++(?:_[A-Z]++)++|(.)\1*+", re.DOTALL)

# These name content, and are in the record of everyone who used it.
_DIGEST = re.compile(rb"(?:sha(?:256|384|512)|blake3)[:-][\w+/]++")
_BLOB = re.compile(rb"(?<![\w+/-])[\w+/-]{4096,}+")
# The digits in these tell of nobody.
_COMMON = re.compile(
    rb"(?<![0-9])(?:19|20)[0-9]{2}([-_]?)(?:0[1-9]|1[0-2])\1(?:0[1-9]|[12][0-9]|3[01])"
    rb"(?:[T_-]?[0-2][0-9](?:-?[0-5][0-9]){0,2}Z?)?(?![0-9])"
    rb"|(?i:(?<![a-z0-9])(?:sha3?|aes|rsa|iso|rfc|pep|utf|cp|windows|u?int|float|base|ed|curve|x"
    rb"|secp|python|py|manylinux|amd|arm|aarch|es|draft|gpt|v)[-_]?[0-9]{1,5}+(?:[-_][0-9]{1,2}+)?"
    rb"(?![0-9])|cve-[0-9]{4}-[0-9]++|(?<![a-z0-9])[0-9]{3,4}x[0-9]{3,4}(?![0-9]))"
    rb"|(?<![0-9])(?:19|20)[0-9]{2}-(?:19|20)[0-9]{2}(?![0-9])"
)
_DIGITS = b"0123456789"
_FEWEST_DIGITS, _FEWEST_ALONE, _FEWEST_GROUPED = 4, 8, 9
_LONGEST_LIMIT = 20
_DAY = 86_400
# A random key has digits among its letters, or few syllables. A name in code is made of them.
_LONG_PIECE = re.compile(rb"[A-Za-z0-9]{12,}+")
_DIGIT_INSIDE = re.compile(rb"[A-Za-z][0-9]++(?=[A-Za-z])")
_SYLLABLE = re.compile(rb"[A-Z]?+[a-z]{2,}+")
_VOWEL = re.compile(rb"(?i)[aeiouy]")
_FEWEST_LETTERS = 16
_WITH_PREFIX = re.compile(rb"(?:A[KS]IA|AIza|(?:sk|gh[pousr]|hf|npm|glpat)[-_])[A-Za-z0-9]{16}")


def identifiers_in(text: bytes) -> Iterator[bytes]:
    """Keys, passwords, account numbers, e-mail addresses and long numbers."""
    text = _BLOB.sub(b" ", _DIGEST.sub(b" ", text))
    if b"@" in text:
        addresses = (match[0] for match in _EMAIL.finditer(text))
        yield from (one for one in addresses if not _NO_MAILBOX.fullmatch(one))
    for match in _WORD.finditer(text):
        if _identifies(word := match[0].strip(b"-_")):
            yield word
            # `card-4111111111111111` is copied without its label too.
            if len(pieces := word.replace(b"_", b"-").split(b"-")) > 1:
                yield from (one for one in pieces if len(one) > 12 and _identifies(one))
    for match in _GROUPED.finditer(text):
        if _digits_in(match[0]) >= _FEWEST_GROUPED and not _is_round(match[0].replace(b" ", b"")):
            yield from (match[0], match[0].replace(b" ", b""))
    for name in _BEFORE_SECRET.finditer(text.lower()):
        assigned = _ASSIGNED.match(text, name.start())
        if assigned and not _NO_SECRET.fullmatch(secret := assigned[assigned.lastindex or 0]):
            yield secret


def _identifies(word: bytes) -> bool:
    if _digits_in(word) >= _FEWEST_DIGITS:
        rest = _COMMON.sub(b"", word).replace(b"-", b"").replace(b"_", b"")
        if rest.isdigit() and len(rest) >= _FEWEST_ALONE:
            return not _is_round(rest)
        has_letter = not word.translate(None, b"-_").isdigit()
        if has_letter and _digits_in(rest) >= _FEWEST_DIGITS and not _is_year(rest):
            return True
    pieces = (_COMMON.sub(b"", one) for one in _LONG_PIECE.findall(word) if _is_random(one))
    return any(map(_is_random, pieces)) or bool(_WITH_PREFIX.match(word))


def _is_random(piece: bytes) -> bool:
    if len(_DIGIT_INSIDE.findall(piece)) >= 2 + (len(piece) < _FEWEST_LETTERS):
        return True
    if len(piece) < _FEWEST_LETTERS or piece.isupper() or piece.islower() or piece.isdigit():
        return False
    spoken = sum(len(one) for one in _SYLLABLE.findall(piece) if _VOWEL.search(one))
    return spoken * 5 < len(piece) * 3


def _is_year(word: bytes) -> bool:
    return re.fullmatch(rb"[a-z]++(?:19|20)[0-9]{2}[a-z]*+", word) is not None


def _is_round(digits: bytes) -> bool:
    """As a limit is: 10000000, 99999999, 4294967296, 2147483647, or a year in seconds."""
    if not digits.isdigit() or len(digits) > _LONGEST_LIMIT:
        return False
    number = int(digits)
    return number % _DAY == 0 or any(
        one & (one - 1) == 0 or len(str(one).rstrip("0")) <= 3 for one in (number, number + 1)
    )


def _digits_in(text: bytes) -> int:
    return len(text) - len(text.translate(None, _DIGITS))


class PackedIdentifiers:
    """Very many, in little more memory than their own bytes. Each is found only as a whole word."""

    _BUCKETS = 2**16

    def __init__(self) -> None:
        self._buckets: dict[int, bytearray] = defaultdict(lambda: bytearray(b"\n"))

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def __contains__(self, one: bytes) -> bool:
        return b"\n%b\n" % one in self._buckets.get(hash(one) % self._BUCKETS, b"")

    def add(self, one: bytes) -> None:
        if one not in self:
            self._buckets[hash(one) % self._BUCKETS] += one + b"\n"

    def occur_in(self, text: bytes) -> bool:
        return bool(self) and any(one in self for one in identifiers_in(text))
