"""Arguments as a tool's JSON schema describes them, so that its server has nothing to convert."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "boolean": TypeAdapter(bool).validate_python,
    "integer": TypeAdapter(int).validate_python,
    "number": TypeAdapter(float).validate_python,
    "array": json.loads,
    "object": json.loads,
}


class Nonconforming(Exception):
    """Its message is for the model."""


def conformed(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """With the schema's types and defaults. Its other constraints are the server's to check."""
    result: dict[str, Any] = _value(arguments, schema, schema, "the arguments")
    return result


def _value(value: Any, schema: Any, root: Any, name: str) -> Any:
    forms = list(_forms(schema, root))
    for kind, form in forms:
        if kind not in _TYPES or type(value) in _TYPES[kind]:
            return _parts(value, form, root, name)
    for kind, form in forms:
        with suppress(KeyError, TypeError, ValueError):
            if type(converted := _CONVERSIONS[kind](value)) in _TYPES[kind]:
                return _parts(converted, form, root, name)
    raise Nonconforming(f"{name} must be of type {' or '.join(kind for kind, _ in forms)}.")


def _parts(value: Any, form: dict[str, Any], root: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_value(item, form.get("items"), root, name) for item in value]
    if not isinstance(value, dict):
        return value
    known, other = form.get("properties", {}), form.get("additionalProperties")
    # Schemas often give null as the default of a type that does not allow it. A secret's is
    # only a mask.
    defaults = {
        key: one["default"]
        for key, one in known.items()
        if isinstance(one, dict) and one.get("default") is not None and not one.get("writeOnly")
    }
    return defaults | {
        key: _value(item, known.get(key, other), root, key) for key, item in value.items()
    }


def _forms(schema: Any, root: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each type that the schema allows, with the part of the schema that describes it."""
    if not isinstance(schema, dict):
        yield "", {}
    elif str(schema.get("$ref")).startswith("#"):
        target = root
        for part in schema["$ref"].split("/")[1:]:
            target = target.get(part) if isinstance(target, dict) else None
        yield from _forms(target, root)
    elif kinds := schema.get("type"):
        yield from ((kind, schema) for kind in ([kinds] if isinstance(kinds, str) else kinds))
    elif choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        forms = [form for choice in choices for form in _forms(choice, root)]
        found = [kind for kind, _ in forms]
        # Of two kinds of object, only the server knows which it will take.
        yield from ((kind, form if found.count(kind) == 1 else {}) for kind, form in forms)
    else:
        yield "", schema
