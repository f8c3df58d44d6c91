"""A hash of the state of an object that need have no JSON form, such as a method's `self`.

What differs in each process, or with use, is left out: locks, connections and frameworks' parts.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import re
import sys
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cached_property, partial
from itertools import chain
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from fednode.graph.fields.json_forms import (
    Former,
    Secret,
    is_model,
    to_text,
)

MOST_PARTS = 10_000
MOST_BYTES = 2**20
_MOST_LEVELS = 50
# Reading another that is written in Python might be a request to a server.
_MAPPINGS = (dict, MappingProxyType, UserDict, ChainMap)
_SEQUENCES = (list, tuple, deque, UserList)
_FUNCTIONS = (FunctionType, BuiltinFunctionType)

# Each name is a module, and stands for the modules inside it too.
_MACHINERY = (
    *("socket", "_socket", "ssl", "_ssl", "select", "selectors", "truststore"),
    *("threading", "_thread", "queue", "_queue", "concurrent", "multiprocessing", "subprocess"),
    *("asyncio", "_asyncio", "_contextvars", "anyio", "trio", "uvloop"),
    *("io", "_io", "tempfile", "mmap", "random", "weakref", "_weakrefset"),
    *("logging", "structlog", "loguru", "opentelemetry", "prometheus_client"),
)
_CONNECTIONS = (
    *("httpcore", "httpcore2", "urllib3.poolmanager", "urllib3.connectionpool", "grpc"),
    *("aiohttp.connector", "aiohttp.cookiejar", "aiosqlite", "redis.connection", "asyncpg.pool"),
    *("psycopg", "psycopg_binary", "psycopg_pool", "sqlalchemy.pool", "sqlalchemy.engine.base"),
    *("sqlalchemy.engine.cursor", "sqlalchemy.orm.session", "sqlalchemy.orm.state"),
)
_PLUMBING_FRAMEWORKS = (
    *("fednode", "pydantic", "pydantic_core"),
    *("langchain", "langchain_core", "langgraph", "langsmith", "deepagents"),
)
# By package, the attributes that its objects set as they are used.
_SET_IN_USE = {
    "httpx": ("_state",),
    "httpx2": ("_state",),
    "openai": ("_platform",),
    "anthropic": ("_platform",),
    "yarl": ("_cache",),
    "langchain_core": ("callbacks", "_tool_call_schema_memo"),
}
_ADDRESS = ("host", "port", "url", "conninfo")


def state_of(value: object) -> Secret | None:
    """None if it is too large to read at each call, or cannot be read."""
    try:
        return Secret(_Walk().hash(value))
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


def _is_cookie_jar(kind: type) -> bool:
    # Importing the module would slow every command's start.
    return issubclass(kind, getattr(sys.modules.get("http.cookiejar"), "CookieJar", ()))


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class _Walk:
    def __init__(self) -> None:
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
        contents = self._contents(value)
        # The rest of such a value is what it has cached.
        is_whole = contents is not None and package_of(kind) in sys.stdlib_module_names
        attributes = [] if is_whole and not issubclass(kind, type) else self._attributes(value)
        held = [kind.__qualname__, contents, attributes]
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
        if is_model(kind) or dataclasses.is_dataclass(kind):
            return self.hash(value.model_extra) if is_model(kind) else None
        if (parts := _parts_of(value)) is not None:
            return self._each(parts)
        if issubclass(kind, Mapping):
            return None
        try:
            return self._text(to_text(list(Former(loose=True).form(value))))
        except TypeError:
            return self._reduced(value)

    def _reduced(self, value: Any) -> object:
        """An extension's object, such as an array, says what it holds to `pickle`."""
        kind: Any = type(value)
        if kind.__reduce__ is object.__reduce__ or is_plumbing(kind) or is_of_framework(kind):
            return None
        if not inspect.ismethoddescriptor(kind.__reduce__) and attributes_of(value):
            return None
        try:
            return None if issubclass(kind, Iterator) else self.hash(value.__reduce__())
        except TypeError:
            return None

    def _attributes(self, value: Any) -> object:
        kind, is_root = type(value), len(self._above) == 1
        is_data = is_model(kind) or dataclasses.is_dataclass(kind)
        if issubclass(kind, type):
            held = _class_attributes(value) if is_root else {}
        elif issubclass(kind, Enum) or _is_cookie_jar(kind):
            held = {}
        elif not is_root and (is_plumbing(kind) or (is_of_framework(kind) and not is_data)):
            held = address_of(value)
        else:
            held = attributes_of(value)
            for name in set_in_use(kind):
                held.pop(name, None)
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


def _parts_of(value: Any) -> Iterable[object] | None:
    """For an object whose state is not in its attributes."""
    kind = type(value)
    if issubclass(kind, partial):
        return [value.func, value.args, value.keywords]
    if issubclass(kind, ModuleType):
        return [value.__name__]
    if kind in _FUNCTIONS:
        return [value.__qualname__, getattr(value, "__self__", None)]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if issubclass(kind, weakref.ref):
        return [value()]
    if kind in weakref.ProxyTypes:
        return [value.__repr__.__self__]
    if hasattr(kind, "SerializePartialToString"):
        return [value.SerializePartialToString(deterministic=True)]
    if kind is re.Pattern:
        return [value.pattern, value.flags]
    if _is_cookie_jar(kind):
        # One that a server has set has a domain, and is another in each session.
        return sorted((one.name, one.value or "") for one in value if not one.domain)
    if issubclass(kind, Mapping | Sequence) and not inspect.isfunction(kind.__getitem__):
        if issubclass(kind, Mapping):
            return (part for pair in value.items() for part in pair)
        # A database's row also has the names of its columns.
        return chain(value, value.keys() if hasattr(kind, "keys") else ())
    return None


def _class_attributes(kind: type) -> dict[str, Any]:
    return {
        name: held
        for base in reversed(kind.__mro__)
        for name, held in vars(base).items()
        if not _is_special(name) and not hasattr(type(held), "__get__")
    }


def is_plumbing(kind: type) -> bool:
    """By its own module alone, since a program's subclass may hold anything."""
    return _is_in(kind, (*_MACHINERY, *_CONNECTIONS))


def is_of_framework(code: object) -> bool:
    # A program may have a package named `agents` too.
    is_openai = hasattr(sys.modules.get("agents"), "RunContextWrapper")
    return _is_in(code, _PLUMBING_FRAMEWORKS) or (is_openai and _is_in(code, ("agents",)))


def address_of(value: object) -> dict[str, object]:
    """Where a pool connects to, if it says."""
    held = getattr(value, "__dict__", {}) if _is_in(type(value), _CONNECTIONS) else {}
    return {name: held[name] for name in _ADDRESS if name in held}


def set_in_use(kind: type) -> set[str]:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return {name for package in packages for name in _SET_IN_USE.get(package, ())}


def _is_in(code: object, modules: tuple[str, ...]) -> bool:
    parts = str(getattr(code, "__module__", "")).split(".")
    return any(".".join(parts[: end + 1]) in modules for end in range(len(parts)))
