"""Adds to a JSON file's text and takes from it, and leaves every other character as it is."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from fednode.graph.fields.values import without_repeated_keys

JsonPath = tuple[str | int, ...]

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+")|//[^\r\n]*|/\*.*?\*/', re.DOTALL)
_GAP = re.compile(r"[\s,:]*")
_INDENT = re.compile(r'^([ \t]+)"', re.MULTILINE)
_DECODER = json.JSONDecoder(object_pairs_hook=without_repeated_keys)


class _Member(NamedTuple):
    name: str | int
    start: int
    value_start: int
    end: int


class JsonText:
    """An empty object or list that it adds spans two lines. So it can tell one from the user's."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.newline = "\r\n" if "\r\n" in text else "\n"
        self._indent = found[1] if (found := _INDENT.search(text)) else "  "

    @property
    def bare(self) -> str:
        """With spaces in place of comments."""
        return _STRING_OR_COMMENT.sub(
            lambda found: found[1] or re.sub(r"[^\r\n]", " ", found[0]), self.text
        )

    def value(self) -> Any:
        return _DECODER.decode(self.bare)

    def append(self, path: JsonPath, value: Any, name: str | None = None) -> None:
        """To the list at `path`, or under `name` to the object."""
        start, _, members = self._container(path)
        lines = json.dumps(value, indent=self._indent).split("\n")
        if value in ({}, []):
            lines = [*lines[0]]
        if name is not None:
            lines[0] = f"{json.dumps(name)}: {lines[0]}"
        margin = self.newline + self._indent * (len(path) + 1)
        at, comma = (members[-1].end, ",") if members else (start + 1, "")
        self.text = self.text[:at] + comma + margin + margin.join(lines) + self.text[at:]

    def remove(self, path: JsonPath) -> None:
        _, _, members = self._container(path[:-1])
        place = [member.name for member in members].index(path[-1])
        member, bare = members[place], self.bare
        before = self.text[: member.start]
        stripped = before.rstrip()
        # The end of a line that holds a comment has to stay.
        if bare[len(stripped) - 1] != " ":
            before = stripped
        after = self.text[member.end :]
        if place:
            comma = bare.index(",", members[place - 1].end)
            before = before[:comma] + before[comma + 1 :]
        elif len(members) > 1:
            comma = bare.index(",", member.end) - member.end
            after = after[:comma] + after[comma + 1 :]
        self.text = before + after

    def is_added_and_empty(self, path: JsonPath) -> bool:
        start, end, _ = self._container(path)
        inside = self.text[start + 1 : end]
        return inside.isspace() and "\n" in inside

    def _container(self, path: JsonPath) -> tuple[int, int, list[_Member]]:
        """Where its brackets are, and what is between them."""
        bare = self.bare
        start = len(bare) - len(bare.lstrip())
        for name in path:
            start = next(one.value_start for one in _members(bare, start)[1] if one.name == name)
        return start, *_members(bare, start)


def _members(bare: str, opening: int) -> tuple[int, list[_Member]]:
    members: list[_Member] = []
    end = opening + 1
    while bare[start := _after_gap(bare, end)] not in "]}":
        name, value_start = len(members), start
        if bare[opening] == "{":
            name, end = _DECODER.raw_decode(bare, start)
            value_start = _after_gap(bare, end)
        end = _DECODER.raw_decode(bare, value_start)[1]
        members.append(_Member(name, start, value_start, end))
    return start, members


def _after_gap(bare: str, at: int) -> int:
    return gap.end() if (gap := _GAP.match(bare, at)) else at
