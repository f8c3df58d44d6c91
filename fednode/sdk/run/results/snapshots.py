"""Keeps a stream, which runs after its call returns, to the arguments that were judged."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections import deque
from typing import Any

from fednode.graph.fields.json_forms import is_model


def is_generator(function: Any) -> bool:
    """Also behind a decorator."""
    return any(
        inspect.isgeneratorfunction(one) or inspect.isasyncgenfunction(one)
        for one in (function, inspect.unwrap(function))
    )


def snapshot(value: Any) -> Any:
    """Copies what a field would record. The rest, such as a private attribute, is shared."""
    try:
        return _copy(value, {})
    except (RecursionError, AttributeError):
        # It has no form either, so its step is never admitted.
        return value


def _copy(value: Any, made: dict[int, Any]) -> Any:
    if id(value) in made:
        return made[id(value)]
    kind = type(value)
    new: Any
    if dataclasses.is_dataclass(kind):
        new = copy.copy(value)
        for field in dataclasses.fields(kind):
            object.__setattr__(new, field.name, _copy(getattr(value, field.name), made))
    elif is_model(kind):
        new = copy.copy(value)
        for held in (vars(new), new.model_extra or {}):
            held.update({name: _copy(part, made) for name, part in held.items()})
    elif isinstance(value, dict | list | deque):
        new = copy.copy(value)
        for at, part in value.items() if isinstance(value, dict) else enumerate(value):
            if (copied := _copy(part, made)) is not part:
                new[at] = copied
    elif kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        new = getattr(kind, "_make", tuple)([_copy(part, made) for part in value])
    elif isinstance(value, set | bytearray):
        new = copy.copy(value)
    else:
        return value
    made[id(value)] = new
    return new
