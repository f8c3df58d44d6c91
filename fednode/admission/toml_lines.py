"""The line of each table and key in a TOML text, which `tomllib` does not keep."""

from __future__ import annotations

import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

# A table's name, then its number among those of that name, then a key.
KeyPath = tuple[str | int, ...]

# A string that is never closed runs to the end of the text.
_TOKEN = re.compile(
    r'''"""(?:[^"\\]++|\\.|"(?!""))*+(?:"{3,5})?|"(?:[^"\\]++|\\.)*+"?'''
    r"""|'''(?:[^']++|'(?!''))*+(?:'{3,5})?|'[^']*+'?"""
    r"|#[^\n]*|[^\s\"'#\[\]{}=,]+|\S|\n",
    re.DOTALL,
)
_ERROR_PLACE = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")


class _Token(NamedTuple):
    text: str
    line: int
    # How many brackets and braces are open around it.
    depth: int


def syntax_error(text: str, error: Exception) -> tuple[int, str]:
    """The line and the message. What is never closed is blamed where it opens."""
    message = str(error)
    place = _ERROR_PLACE.search(message)
    if place and place[1]:
        return int(place[1]), message[: place.start()]
    statements = list(_statements(text))
    if place:
        return statements[-1][0].line, message[: place.start()]
    # The parser gives no place for a number or a nesting that is too large.
    for statement in statements:
        try:
            tomllib.loads("".join(token.text for token in statement))
        except (ValueError, RecursionError):
            return statement[0].line, "a value is too long or nested too deeply"
    return 1, message


def line_of(text: str, path: KeyPath, within: int = 0) -> int:
    """In valid TOML, the line of `path`, or of its nearest holder.

    `within` is a line of the string at `path`, counted from 1.
    """
    places = _first_tokens(text)
    while path and path not in places:
        path = path[:-1]
    if not path:
        return 1
    token = places[path]
    if not within:
        return token.line
    # TOML drops a newline that follows the opening quotes.
    skipped = token.text[3:4] == "\n"
    return token.line + min(within - 1 + skipped, token.text.count("\n"))


def lines_of(text: str) -> dict[KeyPath, int]:
    """Of every table and key in valid TOML."""
    return {path: token.line for path, token in _first_tokens(text).items()}


def _first_tokens(text: str) -> dict[KeyPath, _Token]:
    places: dict[KeyPath, _Token] = {}
    for found, token in _places(text):
        for length in range(1, len(found) + 1):
            places.setdefault(found[:length], token)
    return places


def _places(text: str) -> Iterator[tuple[KeyPath, _Token]]:
    table: KeyPath = ()
    seen: Counter[KeyPath] = Counter()
    for statement in _statements(text):
        words = [token.text for token in statement]
        if words[0] == "[":
            table = _key([word for word in words if word not in ("[", "]")])
            if words[1] == "[" and len(table) == 1:
                seen[table] += 1
            if seen[table[:1]]:
                table = (table[0], seen[table[:1]] - 1, *table[1:])
            yield table, statement[0]
        else:
            equals = words.index("=")
            path = table + _key(words[:equals])
            yield path, statement[equals + 1]
            inline = (token for token in statement if token.text == "{" and token.depth == 1)
            for number, token in enumerate(inline):
                yield (*path, number), token


def _key(words: list[str]) -> KeyPath:
    level, path = tomllib.loads("".join(words) + "=0"), []
    while level:
        ((name, level),) = level.items()
        path.append(name)
    return tuple(path)


def _statements(text: str) -> Iterator[list[_Token]]:
    statement: list[_Token] = []
    line, depth = 1, 0
    for word in _TOKEN.findall(text + "\n"):
        if word != "\n" and not word.startswith("#"):
            statement.append(_Token(word, line, depth))
            depth += (word in ("[", "{")) - (word in ("]", "}"))
        elif statement and depth <= 0:
            yield statement
            statement = []
        line += word.count("\n")
    if statement:
        yield statement
