"""Finds the secrets in arguments that are still JSON, by their JSON schema."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Hide = Callable[[Any], Any]

_IS_HIDDEN = re.compile(r"<(holds a |may hold a )?secret>|fednode:(unbound-)?secret:[0-9a-f.]{64,}")


class Schema(NamedTuple):
    part: Any
    # What its `$ref`s point into.
    root: Mapping[str, Any]


@dataclass(frozen=True)
class Bound:
    """It is recorded as a keyed digest."""

    held: Any = field(repr=False)

    def get_secret_value(self) -> Any:
        return self.held


def bound_once(value: Any) -> Any:
    """For a call in a message, which may have been masked on its way."""
    return value if isinstance(value, str) and _IS_HIDDEN.fullmatch(value) else Bound(value)


def hidden(value: Any, schemas: Iterable[Schema], hide: Hide) -> Any:
    """Beside a secret, what fits no schema is hidden too: a mistyped key, or JSON as text."""
    options = options_of(schemas)
    if value is None or hasattr(value, "get_secret_value") or not holds_secret(options):
        return value
    if any(_is_secret(one.part) for one in options):
        return hide(value)
    if isinstance(value, dict):
        under = {key: parts_under(options, key) for key in value}
        return {
            key: hidden(one, under[key], hide) if under[key] else hide(one)
            for key, one in value.items()
        }
    if isinstance(value, list | tuple) and (items := _items(options)):
        return [hidden(one, items, hide) for one in value]
    # A model's instance has its secrets marked already.
    return value if hasattr(value, "model_dump") else hide(value)


def secrets_in(value: Any, schema: Mapping[str, Any]) -> list[Any]:
    found: list[Any] = []
    hidden(value, [Schema(schema, schema)], found.append)
    return found


def options_of(schemas: Iterable[Schema]) -> list[Schema]:
    """With each reference followed, and each union taken apart."""
    found: dict[int, Schema] = {}
    todo = list(schemas)
    while todo:
        part, root = schema = todo.pop()
        if not isinstance(part, Mapping) or id(part) in found:
            continue
        found[id(part)] = schema
        todo += [
            Schema(one, root) for key in ("anyOf", "oneOf", "allOf") for one in part.get(key) or ()
        ]
        if isinstance(reference := part.get("$ref"), str):
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            todo.append(Schema(target, root))
    return list(found.values())


def parts_under(options: Iterable[Schema], key: object) -> list[Schema]:
    found = (
        Schema((part.get("properties") or {}).get(key, part.get("additionalProperties")), root)
        for part, root in options
    )
    return [one for one in found if isinstance(one.part, Mapping)]


def _items(options: Iterable[Schema]) -> list[Schema]:
    return [
        Schema(one, root)
        for part, root in options
        for one in (part.get("items"), *(part.get("prefixItems") or ()))
        if isinstance(one, Mapping)
    ]


def holds_secret(schemas: Iterable[Schema]) -> bool:
    seen: set[int] = set()
    while options := [one for one in options_of(schemas) if id(one.part) not in seen]:
        if any(_is_secret(one.part) for one in options):
            return True
        seen.update(id(one.part) for one in options)
        schemas = _items(options) + [
            Schema(one, root)
            for part, root in options
            for one in (
                *(part.get("properties") or {}).values(),
                *(part.get("patternProperties") or {}).values(),
                part.get("additionalProperties"),
            )
        ]
    return False


def _is_secret(part: Mapping[str, Any]) -> bool:
    # Pydantic says both, and OpenAPI either.
    return part.get("writeOnly") is True or part.get("format") == "password"
