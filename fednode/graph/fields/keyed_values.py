"""The values that a field holds under some keys: in its JSON, or in JSON that it holds as text."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator

from fednode.graph.fields.copies import json_in, readings, utf8
from fednode.graph.fields.values import decode_value
from fednode.graph.fields.vocabulary import is_data, is_format, names_tool
from fednode.v1 import node_pb2 as pb

_TOKEN = re.compile(
    rb"""(?:"(?P<double>(?:[^"\\]++|\\.)*+)"?|'(?P<single>(?:[^'\\]++|\\.)*+)'?)(?P<key>\s*+:)?"""
    rb"|(?P<number>-?[0-9]{1,100}+(?P<fraction>\.[0-9]++)?+(?!\w))"
    rb"|(?P<opens>[\[{(])|(?P<closes>[\]})])|(?P<word>(?!b['\"])\w++)",
    re.DOTALL,
)


class Keyed:
    def __init__(self, names: Collection[str]) -> None:
        self._names = frozenset(names)
        # Of each name, a part that no escaping changes.
        self._hints = {max(re.split(rb"\W", utf8(name)), key=len) for name in names}
        self._spelt = {
            reading: name
            for name in names
            for spelling in (name, json.dumps(name)[1:-1])
            for reading in readings(utf8(spelling))
        }
        spelt = b"|".join(map(re.escape, self._spelt))
        self._key = re.compile(rb"""["'](%b)["']\s*+:|(?<!\w)(%b)=(?!=)""" % (spelt, spelt))

    def within(self, field: pb.Field) -> Iterator[tuple[str, object]]:
        """Each key that is one of the names, with its value."""
        pending = [decode_value(field)] if not field.commitment and self._may(field.value) else []
        while pending:
            value = pending.pop()
            if isinstance(value, dict):
                for name in self._names & value.keys():
                    yield name, None if names_tool(value, name) else value[name]
                pending += value.values()
            elif isinstance(value, list):
                pending += value
            elif isinstance(value, str | bytes):
                text = utf8(value) if isinstance(value, str) else value
                if not self._may(text):
                    continue
                if (parsed := json_in(text)) is not None:
                    pending.append(parsed)
                else:
                    yield from self._in_prose(text)

    def _may(self, text: bytes) -> bool:
        return any(hint in text for hint in self._hints)

    def _in_prose(self, text: bytes) -> Iterator[tuple[str, object]]:
        """JSON among other words, escaped again or cut short, the `repr` of a dict, and `key=1`."""
        most = 0
        for reading in readings(text):
            found, at = [], 0
            while key := self._key.search(reading, at):
                value, at = _value_at(reading, key.end())
                found.append((self._spelt[key[1] or key[2]], value))
            # Unescaping too often cuts a value at its own quotes, so it must bring a new key.
            if len(found) > most:
                most = len(found)
                yield from ((name, one) for name, parts in found for one in parts or [None])


def _drop_format(record: dict[str, tuple[object, int]], parts: list[object]) -> None:
    values = {key: value for key, (value, _) in record.items()}
    for key, (value, at) in record.items():
        if value is not None and is_format(values, key):
            parts[at] = None


def _value_at(text: bytes, start: int) -> tuple[list[object], int]:
    """Its leaves and its keys that are data, still escaped, and where it ends."""
    parts: list[object] = []
    # For each open bracket, what stands under each key, and where that is in `parts`.
    records: list[dict[str, tuple[object, int]]] = []
    depth, key = 0, ""
    for token in _TOKEN.finditer(text, start):
        depth += bool(token["opens"]) - bool(token["closes"])
        leaf = token["double"] or token["single"]
        if key and records and not token["key"]:
            records[-1][key] = (leaf.decode(errors="replace"), len(parts)) if leaf else (None, 0)
        is_key = token["key"] or (token["word"] and text.startswith(b"=", token.end()))
        key = (leaf or token["word"] or b"").decode(errors="replace") if is_key else ""
        if token["opens"]:
            records.append({})
        elif token["closes"] and records:
            _drop_format(records.pop(), parts)
        if token["number"]:
            parts.append(float(token[0]) if token["fraction"] else int(token[0]))
        elif leaf:
            if not (token["key"] and depth) or is_data(leaf.decode(errors="replace")):
                parts.append(leaf)
        elif token["word"] in (b"true", b"True", b"false", b"False"):
            parts.append(token["word"].lower() == b"true")
        elif (word := token["word"]) and not word.isalpha():
            parts.append(word)
        # A word before a bracket is a call, as in `Decimal('1')`.
        if depth <= 0 and not (token["word"] and text.startswith(b"(", token.end())):
            return parts, token.end()
    return parts, len(text)
