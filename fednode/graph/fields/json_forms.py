"""The JSON form of a Python value, and the shape that says which types it had.

A form is JSON that may also hold a `Decimal` or a `Secret`. A shape holds no data: it is None for
plain JSON, or a list of a type's name and then the shapes of the parts, in order.
A value that has no form is stored as its `safe_repr`, which never shows a secret.
"""

from __future__ import annotations

import base64
import dataclasses
import gc
import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import FrameType, FunctionType, ModuleType
from typing import Any, Self
from uuid import UUID

MAX_NESTING = 200
TOO_DEEP = f"it is nested more than {MAX_NESTING} deep, or contains itself"
# No float is printed with this exponent, so it tells a decimal from one, and is still JSON.
DECIMAL_MARK = "E-0"
DIGEST_PREFIX = "fednode:secret:"
UNBOUND_PREFIX = "fednode:unbound-secret:"

Shape = list[Any] | None
FromDigits = Callable[[str], object]

PLAIN = frozenset({str, int, float, bool, type(None)})
compact_json = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), check_circular=False
).encode

_TEXT = frozenset({str})
_MOST_DIGITS = 4300
# Parts that are held twice count twice, so that a small value cannot take for ever.
_MOST_PARTS = 4_000_000
_DIGITS_A_PART = 16
# Their classes are made from the text that `str` gives.
TEXT_MODULES = ("ipaddress", "fractions", "pydantic.networks", "pydantic_core._pydantic_core")
# A shorter text is too common to mask wherever it appears.
SECRET_CHARS = range(6, 8193)
_MOST_SECRET_TEXTS = 16
_COLLECTIONS = (list, tuple, set, frozenset, deque)
# No repr shows what these hold, and they lead to the whole program.
_OPAQUE = (type, ModuleType, FunctionType, FrameType)
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})

# By the name of a tool that takes a secret, what masks the calls to it in a form.
CALL_MASKS: dict[str, Callable[[Any], Any]] = {}


@dataclasses.dataclass(frozen=True, slots=True)
class Secret:
    """Stands for a secret until the client keys it. No part of it may leave the process."""

    unkeyed: str = dataclasses.field(repr=False)
    # What it holds, for the client to find if it comes back as text.
    texts: tuple[str, ...] = dataclasses.field(default=(), repr=False)


class WrittenNumber(Decimal):
    """A number in another program's JSON, which a float would not write back the same."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    @property
    def is_float(self) -> bool:
        """As 10.50 is. It is stored as written, and rules can do arithmetic with it."""
        return Decimal(repr(float(self.text))) == self and not self.text.endswith(DECIMAL_MARK)


class Former:
    """Forms one value, and changes nothing in it: no iterator is read, and no serializer runs."""

    def __init__(self, *, loose: bool, stand_in: Callable[[object], str] | None = None) -> None:
        """`loose` takes sets, inner bytes and keys that are not text, as a class's fields do."""
        self._loose = loose
        self._stand_in = stand_in
        self._parts = 1
        self.has_secret = False
        self.secret_texts: list[str] = []
        self.has_stand_in = False

    def form(self, value: object) -> tuple[Any, Shape]:
        """Raises `TypeError` or `ValueError`, whose message holds no part of the value."""
        try:
            return self._form(value, MAX_NESTING, self._loose)
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        except AttributeError:
            raise ValueError("one of its fields is not set") from None

    def _form(self, value: Any, levels: int, loose: bool) -> tuple[Any, Shape]:
        kind = type(value)
        if kind in PLAIN:
            return value, None
        if levels == 0:
            raise ValueError(TOO_DEEP)
        levels -= 1
        if kind is dict or kind is list:
            if not value:
                return kind(), None
            return (self._mapping if kind is dict else self._collection)(value, levels, loose)
        if kind is Secret or kind is Hidden or hasattr(kind, "get_secret_value"):
            return self._secret(value, levels), None
        if isinstance(value, Enum):
            form, shape = self._form(value.value, levels, True)
            return form, [name_of(kind), shape]
        if (named := parts_of(value)) is not None:
            forms, shapes = self._each(named.values(), levels, True)
            is_root = getattr(kind, "__pydantic_root_model__", False)
            given = getattr(value, "model_fields_set", named)
            unset = [at for at, name in enumerate(named) if name not in given]
            form = forms[0] if is_root else dict(zip(named, forms, strict=True))
            return form, [name_of(kind), unset, *shapes]
        if isinstance(value, Mapping):
            return self._mapping(value, levels, loose)
        if isinstance(value, _COLLECTIONS if loose else (list, tuple)):
            return self._collection(value, levels, loose)
        if (leaf := _leaf(value, loose)) is not None:
            if isinstance(value, Decimal):
                # Each of its digits is written out, and 1e4000 has many.
                self.count(abs(value.adjusted()) // _DIGITS_A_PART)
            return leaf
        if self._stand_in is None:
            raise TypeError(f"{kind.__name__} is not a JSON type")
        self.has_stand_in = True
        return self._stand_in(value), None

    def count(self, parts: int) -> None:
        """Towards the most that one value may have."""
        self._parts += parts
        if self._parts > _MOST_PARTS:
            raise ValueError(f"it has more than {_MOST_PARTS:,} parts")

    def _each(
        self, items: Iterable[Any], levels: int, loose: bool
    ) -> tuple[list[Any], list[Shape]]:
        forms = list(islice(items, _MOST_PARTS))
        self.count(len(forms))
        shapes: list[Shape] = [None] * len(forms)
        for at, item in enumerate(forms):
            if type(item) not in PLAIN:
                forms[at], shapes[at] = self._form(item, levels, loose)
        return forms, shapes if any(shapes) else []

    def _mapping(self, value: Mapping[Any, Any], levels: int, loose: bool) -> tuple[Any, Shape]:
        has_own_keys = type(value) is dict and _TEXT.issuperset(map(type, value))
        keys, key_shapes = (list(value), []) if has_own_keys else self._keys(value, levels, loose)
        forms, shapes = self._each(value.values(), levels, loose)
        formed = dict(zip(keys, forms, strict=True))
        if any(key_shapes):
            return formed, ["keyed", key_shapes, *shapes]
        return formed, ["dict", *shapes] if shapes else None

    def _keys(
        self, value: Mapping[Any, Any], levels: int, loose: bool
    ) -> tuple[list[str], list[Shape]]:
        keys, key_shapes = [], []
        for key in value:
            form, shape = Former(loose=loose)._form(key, levels, loose)
            if isinstance(form, Decimal):
                form = str(form)
            elif loose and type(form) in PLAIN - {str}:
                form, shape = str(form), ["literal", shape]
            if not isinstance(form, str):
                raise TypeError(f"it has a key of type {type(key).__name__}")
            keys.append(form)
            key_shapes.append(shape)
        if len(set(keys)) != len(keys):
            raise ValueError("two of its keys have the same text")
        return keys, key_shapes

    def _collection(self, value: Any, levels: int, loose: bool) -> tuple[Any, Shape]:
        forms, shapes = self._each(value, levels, loose)
        name = next(kind.__name__ for kind in _COLLECTIONS if isinstance(value, kind))
        if isinstance(value, set | frozenset):
            # A set's order differs between processes.
            order = sorted(range(len(forms)), key=lambda at: (repr(forms[at]), to_text(forms[at])))
            forms, shapes = [forms[at] for at in order], shapes and [shapes[at] for at in order]
        elif hasattr(value, "_make"):
            name = name_of(type(value))
        return forms, [name, *shapes] if shapes or name != "list" else None

    def _secret(self, value: Any, levels: int) -> Secret | str:
        if self._stand_in is not None:
            self.has_stand_in = True
            return "<secret>"
        self.has_secret = True
        if isinstance(value, Secret):
            return value
        held = value.held if isinstance(value, Hidden) else value.get_secret_value()
        form, _ = self._form(held, levels, True)
        text = f"{isinstance(held, bytes)}:{to_text(form)}"
        unkeyed = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
        texts = texts_in([held.decode(errors="replace"), form] if isinstance(held, bytes) else form)
        secret = Secret(unkeyed, tuple(islice(texts, _MOST_SECRET_TEXTS)))
        self.secret_texts += secret.texts
        return secret


def texts_in(form: Any) -> Iterator[str]:
    """Those of a secret's form that are worth looking for in other text."""
    if isinstance(form, Secret):
        yield from form.texts
    elif isinstance(form, dict | list):
        for part in form.values() if isinstance(form, dict) else form:
            yield from texts_in(part)
    elif isinstance(form, str) and len(form) in SECRET_CHARS:
        yield form


@dataclasses.dataclass(frozen=True, slots=True)
class Hidden:
    """A field that its model keeps out of dumps. It still decides what a call does."""

    held: object


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def is_model(kind: type) -> bool:
    return hasattr(kind, "__pydantic_validator__") and hasattr(kind, "model_construct")


def parts_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or a Pydantic model."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        parts = {one.name: getattr(value, one.name) for one in dataclasses.fields(kind)}
    elif is_model(kind):
        held = vars(value)
        parts = {name: held[name] for name in kind.model_fields if name in held}
        parts |= value.__pydantic_extra__ or {}
    else:
        return None
    for name in excluded_fields(kind):
        if parts.get(name) is not None:
            parts[name] = Hidden(parts[name])
    return parts


def excluded_fields(kind: Any) -> list[str]:
    """Those with `exclude=True`, of a Pydantic model or a Pydantic dataclass."""
    fields = kind.model_fields if is_model(kind) else getattr(kind, "__pydantic_fields__", {})
    return [name for name, field in fields.items() if field.exclude]


def type_name(value: object) -> str:
    # A repr may hold an address, and then a second process would not record the same.
    return f"<{type(value).__module__}.{type(value).__qualname__}>"


def _leaf(value: Any, loose: bool) -> tuple[Any, Shape] | None:
    kind = type(value)
    if isinstance(value, str | int | float):
        return value, None
    if isinstance(value, Decimal):
        exponent = value.as_tuple().exponent
        if isinstance(exponent, str) or max(-exponent, abs(value.adjusted())) >= _MOST_DIGITS:
            raise ValueError(f"a Decimal must be finite, with under {_MOST_DIGITS:,} digits")
        return value, ["decimal"]
    if isinstance(value, datetime | time):
        zone = getattr(value.tzinfo, "key", None)
        name = "datetime" if isinstance(value, datetime) else "time"
        return value.isoformat().replace("+00:00", "Z"), [name, zone]
    if isinstance(value, date):
        return value.isoformat(), ["date"]
    if isinstance(value, timedelta):
        import msgspec

        return msgspec.to_builtins(timedelta(0) + value), ["timedelta"]
    if isinstance(value, UUID):
        return str(value), ["uuid"]
    if isinstance(value, PurePath) or (
        kind.__module__ in TEXT_MODULES and any("__str__" in vars(one) for one in kind.__mro__[:-1])
    ):
        return str(value), [name_of(kind)]
    if loose and isinstance(value, bytes | bytearray | memoryview):
        return base64.urlsafe_b64encode(value).decode(), ["bytes"]
    return None


def to_text(form: Any, mark: str = DECIMAL_MARK, *, sort_keys: bool = False) -> str:
    """Compact JSON. `json` cannot write a number with all of a decimal's digits."""

    def text(part: Any) -> str:
        if isinstance(part, dict):
            keys = sorted(part) if sort_keys else part
            return "{" + ",".join([f"{text(key)}:{text(part[key])}" for key in keys]) + "}"
        if isinstance(part, list | tuple):
            return "[" + ",".join([text(item) for item in part]) + "]"
        if isinstance(part, WrittenNumber) and (not mark or part.is_float):
            return part.text
        if isinstance(part, Decimal):
            return f"{part:f}{mark}"
        if isinstance(part, Secret):
            spelt = [one.encode(errors="replace").hex() for one in part.texts]
            return compact_json(UNBOUND_PREFIX + ".".join([part.unkeyed, *spelt]))
        return compact_json(part)

    return text(form)


def read_number(text: str, decimal: FromDigits = Decimal) -> object:
    """For a JSON number that is not an integer."""
    digits = text.removesuffix(DECIMAL_MARK)
    return float(text) if digits == text else decimal(digits)


_MOST_SEARCHED = 100_000


def safe_repr(value: object) -> str:
    try:
        if _may_hold_secret(value):
            form, _ = Former(loose=True, stand_in=type_name).form(value)
            for mask in set(CALL_MASKS.values()):
                form = mask(form)
            text = to_text(form, "")
        else:
            text = repr(value)
        return text.encode(errors="backslashreplace").decode()
    except Exception:  # The value's own code failed, and the outcome must still be recorded.
        return object.__repr__(value)


def _may_hold_secret(value: object) -> bool:
    """Any object's repr may show what it refers to, and a model's shows its excluded fields."""
    pending, seen = [value], set[int]()
    while pending:
        kind = type(part := pending.pop())
        if type(part) is str and part in CALL_MASKS:
            return True
        if kind in _SCALARS or issubclass(kind, _OPAQUE) or id(part) in seen:
            continue
        seen.add(id(part))
        if len(seen) > _MOST_SEARCHED or hasattr(kind, "get_secret_value"):
            return True
        if any(getattr(part, name, None) is not None for name in excluded_fields(kind)):
            return True
        pending += gc.get_referents(part)
    return False
