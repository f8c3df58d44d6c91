"""What an argument's form leaves out and an approval must bind: classes, unset and private state.

Each object gets a mark. A mark's place is given by fields' names and by positions, and never by a
mapping's keys, so the marks hold nothing of a value that is later erased or withheld.
"""

from __future__ import annotations

import inspect
import re
import secrets
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from types import (
    ModuleType,
)
from typing import Any

from fednode.errors import InvalidInput, UnencodableField
from fednode.graph import kinds
from fednode.graph.fields.histories import plain_size
from fednode.graph.fields.json_forms import (
    TOO_DEEP,
    Former,
    Hidden,
    WrittenNumber,
    is_model,
    parts_of,
    to_text,
)
from fednode.graph.fields.object_state import (
    attributes_of,
    package_of,
    state_of,
)
from fednode.graph.fields.values import RESERVED_PREFIX, TYPES_FIELD

# The steps whose arguments are marked.
CALLS = (kinds.TOOL, kinds.PROMPT)
# In the mark of an object that is also a JSON value, and equal to it.
EXTENDS = "extends"
# In the mark of a tuple, a date or another value of the standard library.
STDLIB = "stdlib"
# Among a call's fields, and then among its types, the object that it is a method of.
RECEIVER = "fednode:self"

Mark = dict[str, Any]

_SCALARS = frozenset({str, int, float, bool, type(None)})
_JSON_TYPES = (str, int, float, dict, list, tuple)
# Their stored form is no other type's.
_UNMARKED = frozenset({dict, list, Decimal, WrittenNumber})
_MOST_MARKS = 100
# A checkpoint rebuilds these, and does not keep which fields were set or the classes inside.
_FRAMEWORKS = frozenset({"langchain", "langchain_core", "langgraph"})
_QUALIFIER = re.compile(r"[\w<>]+\.")


class Types(dict[str, list[Mark]]):
    """The marks of each argument that has any. No other value may be a step's `TYPES_FIELD`.

    An empty one is not stored, and keeps a proposal from marking its fields.
    """


class Receiver(Mark):
    """The mark of a method's `self` or `cls`. No other value may be given as `RECEIVER`."""

    def __init__(self, *held: object, given: Mapping[str, object] | None = None) -> None:
        """`given` is what a framework passes beside the arguments, such as a run's context."""
        given = given or {}
        classes = [one if isinstance(one, type) else type(one) for one in held]
        super().__init__({"class": ", ".join(map(_name_of, classes)) or "function"})
        if given:
            self["given"] = sorted(given)
        # Most functions that ask for a context get none, and that needs no key from the peer.
        if held or not all(
            one is None or (type(one) is dict and not one) for one in given.values()
        ):
            self.update(_state(*held, *([dict(sorted(given.items()))] if given else [])))


def receiver_of(function: Any) -> object | None:
    """A bound method's object, a callable object or a partial. A function carries no state."""
    if not callable(function):
        return None
    function = inspect.unwrap(function, stop=lambda one: not inspect.isfunction(one))
    if inspect.isroutine(function) or isinstance(function, type):
        function = getattr(function, "__self__", None)
    return None if isinstance(function, ModuleType) else function


_NEED_NO_MARKS = _SCALARS | {bytes, Receiver}


def passes_for_json(mark: Mark) -> bool:
    """The first release stored such an argument as the JSON or the bytes that it equals."""
    is_builtin = STDLIB in mark and mark["class"] in ("tuple", "bytearray", "memoryview")
    return is_builtin or EXTENDS in mark or "more" in mark


def types_of(given: Mapping[str, Any]) -> Types:
    """For values that are known to have a form. Raises `UnencodableField`, naming the argument."""
    check_not_reserved(given)
    types = Types()
    names = [name for name in given if type(given[name]) not in _NEED_NO_MARKS]
    for name in sorted(names, key=str):
        if _is_a_frameworks_history(given[name]) or plain_size(given[name]):
            continue
        try:
            marks = list(_marks(given[name], (), Former(loose=True)))
            # A mark for each of a million rows would not fit in the step.
            if rest := marks[_MOST_MARKS:]:
                marks[_MOST_MARKS:] = [{"more": len(rest), "private": _hidden(rest)}]
            if marks:
                types[name] = marks
        except (TypeError, ValueError, RecursionError) as error:
            reason = TOO_DEEP if isinstance(error, RecursionError) else error
            raise UnencodableField(
                f"the argument {name!r} cannot be bound: {reason}",
                remedy="Keep what has no JSON form out of the object, as in a closure.",
            ) from None
    return types


def check_not_reserved(given: Mapping[str, Any], name: str = TYPES_FIELD) -> None:
    if name in given:
        raise InvalidInput(f"the field {name!r} starts with the reserved {RESERVED_PREFIX!r}")


def unmarked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Fields whose classes do not reach what runs, or must not be recorded."""
    check_not_reserved(given)
    return {**given, TYPES_FIELD: Types()}


def _is_a_frameworks_history(value: Any) -> bool:
    if type(value) is not list:
        return False
    return _FRAMEWORKS.issuperset(map(package_of, set(map(type, value))))


def _marks(value: Any, path: tuple[str | int, ...], former: Former) -> Iterator[Mark]:
    kind = type(value)
    if kind in _SCALARS or (package := package_of(kind)) in _FRAMEWORKS:
        return
    at = {"at": ".".join(map(str, path))} if path else {}
    if kind is Hidden or hasattr(kind, "get_secret_value"):
        held = value.held if kind is Hidden else value.get_secret_value()
        if inner := list(_marks(held, (), former)):
            yield at | {"private": _hidden(inner)}
        # A program's own class may hold more than the secret, and none of that is stored.
        if package not in ("fednode", "pydantic"):
            yield at | {"class": _name_of(kind)} | _state(value)
        return
    named = None if kind in _UNMARKED or isinstance(value, Enum) else parts_of(value)
    if kind not in _UNMARKED and package != "fednode":
        yield at | _mark(value, named, former)
    for step, part in _parts(value, named, former):
        if type(part) not in _SCALARS:
            yield from _marks(part, (*path, step), former)
    # A stored key is text, whatever it was.
    for number, key in enumerate(value) if named is None and isinstance(value, Mapping) else ():
        if type(key) is not str and (type(key) in _SCALARS or type(key) is Decimal):
            place = ".".join(map(str, (*path, f"key{number}")))
            yield {"at": place, "class": type(key).__name__, STDLIB: True}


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
    mark: Mark = {"class": _name_of(kind)}
    base = next((one for one in _JSON_TYPES if isinstance(value, one)), None)
    if base is not None and base is not kind:
        mark[EXTENDS] = base.__name__
    is_own = named is not None or isinstance(value, Enum)
    if not is_own and package_of(kind) in sys.stdlib_module_names:
        mark[STDLIB] = True
    # Its text has only the offset, and tomorrow's may be another.
    if isinstance(value, datetime | time) and (zone := getattr(value.tzinfo, "key", None)):
        mark["private"] = _hidden(zone)
    if is_model(kind) and (unset := sorted(kind.model_fields.keys() - value.model_fields_set)):
        mark["unset"] = unset
    has_state = named is not None or (base is not None and not isinstance(value, Enum))
    state = attributes_of(value) if has_state and kind is not tuple else {}
    if state := {name: held for name, held in state.items() if name not in (named or ())}:
        forms = {}
        for attribute, held in sorted(state.items()):
            try:
                forms[attribute] = [former.form(Hidden(held))[0], list(_marks(held, (), former))]
            except TypeError as error:
                raise TypeError(f"in {kind.__qualname__}.{attribute}, {error}") from None
        mark["private"] = former.form(Hidden(forms))[0]
    return mark


def _name_of(kind: type) -> str:
    # No module is named, not even in `Box[list[app.Item]]`: a script's is `__main__` only at times.
    name, bracket, parameters = kind.__qualname__.partition("[")
    return name + bracket + _QUALIFIER.sub("", parameters)


def _state(*values: object) -> Mark:
    """State that cannot be read equals no other, so that no approval admits it."""
    states = [state_of(one) for one in values]
    hashes = [one.unkeyed for one in states if one is not None]
    state = state_of(hashes) if len(hashes) == len(states) else None
    return {"unbound": secrets.token_hex(16)} if state is None else {"private": state}


def _hidden(value: object) -> Any:
    return Former(loose=True).form(Hidden(value))[0]
