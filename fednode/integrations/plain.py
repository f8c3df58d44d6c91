"""A framework's objects as values that a field can hold. Looking at them changes none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_SCALARS = (str, int, float, bool, type(None))


def plain(value: Any) -> Any:
    """Models, enums and dates as JSON. Of an object with no such form, only its type is kept."""
    try:
        return value if isinstance(value, bytes) else _plain(value)
    except (ValueError, RecursionError):
        # Such as a cycle, which the field will refuse by name.
        return value


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, BaseModel):
        return _plain(value.model_dump(by_alias=False, warnings=False))
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        # A set's order differs between processes.
        return sorted(map(_plain, value), key=repr)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Iterator):
        # Reading a file or a generator would leave nothing for the agent.
        return _type_of(value)
    return to_jsonable_python(value, bytes_mode="base64", fallback=_type_of)


def _type_of(value: object) -> str:
    # A repr may hold an address, and then a second process would not find the same step.
    return f"<{type(value).__module__}.{type(value).__qualname__}>"
