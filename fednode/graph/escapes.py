"""What a text may have been before it was escaped: as JSON, by `repr`, in a URL or in HTML."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from html.entities import html5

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
