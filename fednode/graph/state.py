"""A hash of what an object holds, for one that need have no JSON form, such as a method's self."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cached_property, partial
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

from fednode.graph.forms import Former, Secret, is_model, to_text

MOST_PARTS = 10_000
MOST_BYTES = 2**20
_MOST_LEVELS = 50
# Reading any other mapping or sequence might be a request to a server.
_MAPPINGS = (dict, MappingProxyType, UserDict, ChainMap)
_SEQUENCES = (list, tuple, deque, UserList)


def state_of(value: object) -> Secret | None:
    """None if it is too large to read at each call, or cannot be read."""
    try:
        return Secret(_Walk(value).hash(value))
    except Exception:  # Its own code may fail, or another thread change it meanwhile.
        return None


def attributes_of(value: Any) -> dict[str, Any]:
    """An instance's own. A cached property comes and goes, and is left out."""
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
        if not _is_special(name)
        and not any(isinstance(vars(base).get(name), cached_property) for base in kind.__mro__)
    }


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _packages_of(value: Any) -> set[str]:
    if isinstance(value, partial):
        return _packages_of(getattr(value.func, "__self__", value.func))
    if inspect.isfunction(value):
        return {str(value.__module__).partition(".")[0]}
    return set(map(package_of, (value if isinstance(value, type) else type(value)).__mro__))


class _Walk:
    def __init__(self, root: object) -> None:
        # Any other package's objects, such as connections and locks, count by their class.
        self._packages = _packages_of(root) - sys.stdlib_module_names
        self._parts, self._bytes = MOST_PARTS, MOST_BYTES
        self._above: list[int] = []

    def hash(self, value: Any) -> str:
        self._parts -= 1
        if self._parts < 0 or len(self._above) > _MOST_LEVELS:
            raise OverflowError
        # Most parts are small scalars, whose text is cheaper than their hash.
        kind = type(value)
        if kind is str and len(value) < 64:
            self._spend(len(value))
            return f"text {value}"
        if value is None or kind in (bool, float) or (kind is int and value.bit_length() < 64):
            return f"scalar {value!r}"
        if id(value) in self._above:
            return f"above {self._above.index(id(value))}"
        self._above.append(id(value))
        held = [kind.__qualname__, self._contents(value), self._attributes(value)]
        self._above.pop()
        return hashlib.sha256(ascii(held).encode()).hexdigest()

    def _contents(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, Enum):
            return self.hash(value.value)
        if issubclass(kind, str | bytes | bytearray):
            return self._text(value)
        if issubclass(kind, int):
            return self._text(hex(value))
        if issubclass(kind, type):
            return value.__qualname__
        if hasattr(kind, "get_secret_value"):
            return self.hash(value.get_secret_value())
        if issubclass(kind, _MAPPINGS):
            return self._each(part for pair in value.items() for part in pair)
        if issubclass(kind, _SEQUENCES):
            return self._each(value)
        if issubclass(kind, set | frozenset):
            return sorted(self._each(value))
        if issubclass(kind, partial):
            called = getattr(value.func, "__self__", value.func)
            return self._each([called, value.args, value.keywords])
        if is_model(kind) or dataclasses.is_dataclass(kind) or issubclass(kind, Mapping):
            return self.hash(value.model_extra) if is_model(kind) else None
        try:
            return self._text(to_text(list(Former(loose=True).form(value))))
        except TypeError:
            return None

    def _attributes(self, value: Any) -> object:
        kind, is_root = type(value), len(self._above) == 1
        if issubclass(kind, type):
            held = _class_attributes(value) if is_root else {}
        elif issubclass(kind, Enum):
            held = {}
        elif (
            is_root
            or package_of(kind) in self._packages
            or kind is SimpleNamespace
            or is_model(kind)
            or dataclasses.is_dataclass(kind)
        ):
            held = attributes_of(value)
        else:
            held = {}
        return [(name, self.hash(held[name])) for name in sorted(held)]

    def _each(self, parts: Iterable[object]) -> list[str]:
        return [self.hash(part) for part in parts]

    def _spend(self, size: int) -> None:
        self._bytes -= size
        if self._bytes < 0:
            raise OverflowError

    def _text(self, text: str | bytes | bytearray) -> str:
        self._spend(len(text))
        data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        return hashlib.sha256(data).hexdigest()


def _class_attributes(kind: type) -> dict[str, Any]:
    return {
        name: held
        for base in reversed(kind.__mro__)
        for name, held in vars(base).items()
        if not _is_special(name) and not hasattr(type(held), "__get__")
    }
