"""What an argument's form leaves out and an approval must bind: classes, unset and private state.

Each object gets a mark. A mark's place is given by fields' names and by positions, and never by a
mapping's keys, so the marks hold nothing of a value that is later erased or withheld.
"""

from __future__ import annotations

import dataclasses
import re
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cached_property
from types import MemberDescriptorType
from typing import Any

from fednode.errors import InvalidInput, UnencodableField
from fednode.graph import kinds
from fednode.graph.forms import TOO_DEEP, Former, Hidden, is_model, parts_of, to_text
from fednode.graph.values import RESERVED_PREFIX, TYPES_FIELD

# The steps whose arguments are marked.
CALLS = (kinds.TOOL, kinds.PROMPT)
# In the mark of an object that is also a JSON value, and equal to it.
EXTENDS = "extends"

Mark = dict[str, Any]

_SCALARS = frozenset({str, int, float, bool, type(None), bytes})
_JSON_TYPES = (str, int, float, dict, list, tuple)
_UNMARKED_PACKAGES = frozenset({"builtins", "collections", "fednode"})
# A checkpoint rebuilds these, and does not keep which fields were set or the classes inside.
_FRAMEWORKS = frozenset({"langchain", "langchain_core", "langgraph"})
_QUALIFIER = re.compile(r"[\w<>]+\.")


class Types(dict[str, list[Mark]]):
    """The marks of each argument that has any. No other value may be a step's `TYPES_FIELD`.

    An empty one is not stored, and keeps a proposal from marking its fields.
    """


def types_of(given: Mapping[str, Any]) -> Types:
    """For values that are known to have a form. Raises `UnencodableField`, naming the argument."""
    check_not_reserved(given)
    types = Types()
    for name in sorted([name for name in given if type(given[name]) not in _SCALARS], key=str):
        try:
            if marks := list(_marks(given[name], (), Former(loose=True))):
                types[name] = marks
        except (TypeError, ValueError, RecursionError) as error:
            reason = TOO_DEEP if isinstance(error, RecursionError) else error
            raise UnencodableField(
                f"the argument {name!r} cannot be bound: {reason}",
                remedy="Keep what has no JSON form out of the object, as in a closure.",
            ) from None
    return types


def check_not_reserved(given: Mapping[str, Any]) -> None:
    if TYPES_FIELD in given:
        raise InvalidInput(
            f"the field {TYPES_FIELD!r} starts with the reserved {RESERVED_PREFIX!r}"
        )


def unmarked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Fields whose classes do not reach what runs, or must not be recorded."""
    check_not_reserved(given)
    return {**given, TYPES_FIELD: Types()}


def _marks(value: Any, path: tuple[str | int, ...], former: Former) -> Iterator[Mark]:
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if kind in _SCALARS or package in _FRAMEWORKS:
        return
    at = {"at": ".".join(map(str, path))} if path and kind not in _JSON_TYPES else {}
    if kind is Hidden or hasattr(kind, "get_secret_value"):
        held = value.held if kind is Hidden else value.get_secret_value()
        if inner := list(_marks(held, (), former)):
            yield at | {"private": former.form(Hidden(inner))[0]}
        return
    named = None if isinstance(value, Enum) else parts_of(value)
    if package not in _UNMARKED_PACKAGES and (
        named is not None or isinstance(value, (Enum, Mapping, set, frozenset, *_JSON_TYPES))
    ):
        yield at | _mark(value, named, former)
    for step, part in _parts(value, named, former):
        if type(part) not in _SCALARS:
            yield from _marks(part, (*path, step), former)


def _parts(
    value: Any, named: dict[str, Any] | None, former: Former
) -> Iterator[tuple[str | int, Any]]:
    if named is not None:
        extra = (value.model_extra if is_model(type(value)) else None) or ()
        for at, (name, part) in enumerate(named.items()):
            yield at if name in extra else name, part
    elif isinstance(value, Enum):
        return
    elif isinstance(value, Mapping):
        for at, (key, part) in enumerate(value.items()):
            if type(key) not in _SCALARS:
                yield f"key{at}", key
            yield at, part
    elif isinstance(value, set | frozenset):
        # A set's order differs between processes.
        def text(item: object) -> str:
            return to_text([former.form(item)[0], list(_marks(item, (), former))])

        yield from enumerate(sorted(value, key=text))
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)


def _mark(value: Any, named: dict[str, Any] | None, former: Former) -> Mark:
    kind = type(value)
    # No module is named, not even in `Box[list[app.Item]]`: a script's is `__main__` only at times.
    name, bracket, parameters = kind.__qualname__.partition("[")
    mark: Mark = {"class": name + bracket + _QUALIFIER.sub("", parameters)}
    if base := next((one for one in _JSON_TYPES if isinstance(value, one)), None):
        mark[EXTENDS] = base.__name__
    if is_model(kind) and (unset := sorted(kind.model_fields.keys() - value.model_fields_set)):
        mark["unset"] = unset
    has_state = named is not None or (base is not None and not isinstance(value, Enum))
    if has_state and (state := _private_state(value, named or {})):
        forms = {}
        for attribute, held in sorted(state.items()):
            try:
                forms[attribute] = [former.form(Hidden(held))[0], list(_marks(held, (), former))]
            except TypeError as error:
                raise TypeError(f"in {name}.{attribute}, {error}") from None
        mark["private"] = former.form(Hidden(forms))[0]
    return mark


def _private_state(value: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    """What an object holds besides its fields. A cached property comes and goes, and is left."""
    kind = type(value)
    state = dict(getattr(value, "__dict__", ()))
    for base in kind.__mro__:
        for name in vars(base) if "__slots__" in vars(base) else ():
            is_slot = isinstance(vars(base)[name], MemberDescriptorType)
            if is_slot and not name.startswith("__") and hasattr(value, name):
                state[name] = getattr(value, name)
    if is_model(kind) and not dataclasses.is_dataclass(kind):
        state |= value.__pydantic_private__ or {}
    return {
        name: held
        for name, held in state.items()
        if name not in named
        and not (name.startswith("__") and name.endswith("__"))
        and not any(isinstance(vars(base).get(name), cached_property) for base in kind.__mro__)
    }
