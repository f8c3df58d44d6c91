"""What an argument's form leaves out and an approval must bind: classes, unset and private state.

Each object gets a mark. A mark's place is given by fields' names and by positions, and never by a
mapping's keys, so the marks hold nothing of a value that is later erased or withheld.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import re
import secrets
import sys
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, time
from decimal import Decimal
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

from fednode.errors import InvalidInput, UnencodableField
from fednode.graph import kinds
from fednode.graph.fields.json_forms import (
    TOO_DEEP,
    Former,
    Hidden,
    Secret,
    is_model,
    parts_of,
    to_text,
)
from fednode.graph.fields.values import RESERVED_PREFIX, TYPES_FIELD

# What differs in each process, or with use, and so is left out of an object's state.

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


# A hash of what an object holds, for one that need have no JSON form, such as a method's self.

MOST_PARTS = 10_000
MOST_BYTES = 2**20
_MOST_LEVELS = 50
# Reading another that is written in Python might be a request to a server.
_MAPPINGS = (dict, MappingProxyType, UserDict, ChainMap)
_SEQUENCES = (list, tuple, deque, UserList)
_FUNCTIONS = (FunctionType, BuiltinFunctionType)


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
_UNMARKED = frozenset({dict, list, Decimal})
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
