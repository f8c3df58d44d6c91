"""A span's attributes, from which values are moved, so that erasing a field leaves no copy.

A source is an attribute's name, and then any keys or positions in its JSON, each after a `/`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from fednode.errors import InvalidInput
from fednode.graph.fields.exact_json import read_json
from fednode.graph.fields.json_forms import MAX_NESTING, WrittenNumber
from fednode.graph.limits.json_values import has_too_many_values
from fednode.integrations.otlp.conventions import Condition, conventions

Unpack = Callable[[Any], Any]

# Attributes cannot nest, so a list comes as `messages.0.role` and so on.
LIST_ITEM = re.compile(r"(.+?)\.([0-9]{1,9}\..+)", re.DOTALL)
_POSITION = re.compile("[0-9]{1,9}")
_STARTS_AS_JSON = re.compile(r"\s*[\[{]")
# A value may end up that far inside a field.
_OWN_LEVELS = 30
_MOST_DIGITS = 1000


class Attributes:
    def __init__(self, values: Mapping[str, Any], unpack: Unpack, facts: Mapping[str, str]) -> None:
        """`facts` are for conditions and names, and are no attributes."""
        self.rest = dict(values)
        self.unpack = unpack
        self._facts = facts
        self._lists: dict[str, dict[str, str]] = defaultdict(dict)
        for name in values:
            if item := LIST_ITEM.fullmatch(name):
                self._lists[item[1]][name] = item[2]

    def get(self, source: str) -> Any:
        if "/" not in source:
            return self._facts[source] if source in self._facts else self.rest.get(source)
        name, *path = source.split("/")
        return _split(self.unpack(self.rest.get(name)), path)[0]

    def meet(self, condition: Condition) -> bool:
        return holds(condition, self.get)

    def add(self, name: str, value: object) -> bool:
        """False if the name has another value."""
        known: object = self.rest.setdefault(name, value)
        return known == value or self.unpack(known) == self.unpack(value)

    def decode(self, name: str) -> None:
        """Reads the JSON of any value, or of each in a list."""

        def decoded(text: object) -> object:
            values = self.unpack(f"[{text}]") if isinstance(text, str) else None
            is_one = isinstance(values, list) and len(values) == 1 and values[0] is not None
            return values[0] if values and is_one else text

        given = self.rest[name]
        self.rest[name] = list(map(decoded, given)) if isinstance(given, list) else decoded(given)

    def unpack_parts(self, name: str) -> None:
        parts = self.unpack(self.rest[name])
        if not (parts and isinstance(parts, list)):
            return
        if all(isinstance(part, dict) and "type" in part for part in parts):
            self.rest[name] = parts

    def move(self, source: str, into: Callable[[Any], Any], *, lists: bool) -> None:
        """`into` is given any value, and returns what it did not take of it."""
        name, *path = source.split("/")
        if name in self.rest:
            value, around = _split(self.unpack(self.rest[name]) if path else self.rest[name], path)
            if value is None or (left := into(value)) is value:
                return
            if path and left is not None:
                return
            if (left := around if path else left) in (None, {}):
                del self.rest[name]
            else:
                self.rest[name] = left
        elif lists and not path and name in self._lists:
            items, used = _nested(self._lists[name], self.rest)
            if items and into(items) is None:
                for one in used:
                    del self.rest[one]


def holds(condition: Condition, value_of: Callable[[str], object]) -> bool:
    for source, wanted in condition.items():
        if (value := value_of(source)) is None:
            return False
        if wanted == "+":
            if not value:
                return False
        elif wanted != "*":
            options = [wanted] if isinstance(wanted, str) else wanted
            if not is_among(str(value).lower(), map(str.lower, options)):
                return False
    return True


def is_among(text: str, patterns: Iterable[str]) -> bool:
    return any(text.startswith(one[:-1]) if one[-1:] == "*" else text == one for one in patterns)


def unpacked(value: object) -> Any:
    """An object or a list in JSON text becomes a value, if a field can keep all of it."""
    if isinstance(value, str) and _STARTS_AS_JSON.match(value):
        with suppress(InvalidInput, UnicodeError):
            if not has_too_many_values([value.encode()]):
                parsed = read_json(value)
                return parsed if _fits(parsed, MAX_NESTING - _OWN_LEVELS) else value
    return value


def _fits(value: object, room: int) -> bool:
    if isinstance(value, WrittenNumber):
        return len(value.text) + abs(value.adjusted()) < _MOST_DIGITS
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return room > 0 and all(_fits(item, room - 1) for item in items)


def _split(value: Any, path: list[str]) -> tuple[Any, Any]:
    """What is at the path, and a copy of the value without it."""
    if not path:
        return value, None
    step = path[0]
    if isinstance(value, dict) and step in value:
        found, left = _split(value[step], path[1:])
        others = {key: one for key, one in value.items() if key != step}
        return found, others if left is None else value | {step: left}
    if isinstance(value, list) and step.isdigit() and (at := int(step)) < len(value):
        found, left = _split(value[at], path[1:])
        return found, [*value[:at], *([] if left is None else [left]), *value[at + 1 :]]
    return None, value


class _Branch(dict[str, Any]):
    """Made from attributes' names, unlike an object that is an attribute's value."""

    def plain(self) -> Any:
        made = {key: one.plain() if isinstance(one, _Branch) else one for key, one in self.items()}
        if all(map(_POSITION.fullmatch, made)):
            return [made[key] for key in sorted(made, key=int)]
        return made


@cache
def _wrappers() -> re.Pattern[str]:
    names = "|".join(re.escape(name) for one in conventions() for name in one.wrappers)
    return re.compile(rf"(?<=[0-9]\.)(?:{names})\.")


@cache
def _aliases() -> dict[str, str]:
    return {theirs: ours for one in conventions() for theirs, ours in one.aliases.items()}


def _nested(paths: dict[str, str], values: dict[str, Any]) -> tuple[list[Any], list[str]]:
    """The list, and the attributes in it. One whose place is taken stays out."""
    top, used = _Branch(), []
    for name in filter(values.__contains__, paths):
        position, _, path = _wrappers().sub("", paths[name]).partition(".")
        *above, key = position, *_aliases().get(path, path).split(".", _OWN_LEVELS // 3 - 1)
        branch: Any = top
        for step in above:
            branch = branch.setdefault(step, _Branch()) if isinstance(branch, _Branch) else None
        if isinstance(branch, _Branch) and key not in branch:
            branch[key] = values[name]
            used.append(name)
    return top.plain(), used
