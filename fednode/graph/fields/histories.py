"""A long list, such as a chat's history, which every step must read and encode again.

A program may have changed any earlier message, so nothing is remembered between steps. Compiled
iterators read the list instead, and Python runs only for a message that needs it.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache
from itertools import chain, compress, count
from operator import attrgetter, length_hint
from typing import Any, NamedTuple

from fednode.graph.commitments import MAX_BODY_BYTES
from fednode.graph.fields.json_forms import (
    PLAIN,
    Former,
    compact_json,
    excluded_fields,
    is_model,
)

# A shorter value is walked sooner, part by part.
_FEWEST_ITEMS, _FEWEST_BYTES = 8, 2**11
# These bound the work on a value that contains itself, or has very many parts.
_MOST_LEVELS, _MOST_PARTS, _MOST_HALVINGS = 32, 2**18, 7
# One search for all texts lists every match, which for more bytes could take much memory.
_MOST_SEARCHED_AT_ONCE = 2**20
_CONTAINERS = frozenset({list, dict})
_PLAIN_OR_CONTAINERS = PLAIN | _CONTAINERS


class Measures(NamedTuple):
    # At most that of its JSON.
    size: int
    parts: int
    floats: list[float]


class PlainList(list[Any]):
    """A long list of JSON's own types alone, with no secret, class or shape to look for.

    Its parts are still the program's own, so it is encoded at once, and never kept.
    """

    __slots__ = ("measures",)
    measures: Measures


def measured(value: Any) -> Any:
    """A `PlainList` in the place of a long list of plain JSON. Any other value as it is."""
    is_long = type(value) is list and len(value) >= _FEWEST_ITEMS
    return (is_long and _as_plain(value)) or value


def plain_size(value: Any) -> int:
    """At most the size of its JSON, for a long value of JSON's own types alone. Otherwise 0."""
    if type(value) is PlainList:
        return value.measures.size
    is_long = type(value) in _CONTAINERS and len(value) >= _FEWEST_ITEMS
    return measures.size if is_long and (measures := _measure(value)) else 0


def measured_form(value: Any, former: Former) -> Any:
    """Its form, as a `PlainList` if it can be. The former walks only the messages that need it."""
    if type(value) is not list or len(value) < _FEWEST_ITEMS:
        return former.form(value)[0]

    def forms(items: list[Any], halvings: int) -> list[Any]:
        if len(items) < _FEWEST_ITEMS or not halvings:
            return former.form(items)[0]  # type: ignore[no-any-return]
        if plain := _as_plain(_rows(items)):
            former.count(plain.measures.parts)
            return plain
        half = len(items) // 2
        return forms(items[:half], halvings - 1) + forms(items[half:], halvings - 1)

    return measured(forms(value, _MOST_HALVINGS + 1))


def plain_json(plain: PlainList) -> bytes | None:
    """The bytes that `json` gives, in a tenth of its time. None if msgspec's would differ."""
    from msgspec import EncodeError, json

    floats = plain.measures.floats
    # It takes no lone surrogate, and has its own way with an exponent and with NaN.
    with suppress(ValueError, EncodeError):
        if json.encode(floats) == compact_json(floats).encode():
            return json.encode(plain)
    return None


def items_in(data: bytes) -> list[bytes] | None:
    """The JSON of each item of a long list. None if it is to be read whole."""
    if len(data) < _FEWEST_BYTES or not data.startswith(b"["):
        return None
    if len(data) > _MOST_PARTS and data.count(b",") > _MOST_PARTS:
        return None
    from msgspec import DecodeError, Raw, json

    try:
        return [*map(bytes, json.decode(data, type=list[Raw]))]
    except (DecodeError, RecursionError):
        # It takes neither NaN nor a lone surrogate.
        return None


def holding(texts: Collection[str], items: list[bytes]) -> list[int]:
    """The places of the items whose JSON has one of those texts, in a key or in a string."""
    spelt, find_all = _search_for(frozenset(texts))
    if b"" in spelt or max(map(len, items), default=0) > _MOST_SEARCHED_AT_ONCE:
        return places(any(one in item for one in spelt) for item in items)
    return places(map(find_all, items))


def places(flags: Iterable[object]) -> list[int]:
    return [*compress(count(), flags)]


def each_holding(texts: Collection[str], change: Callable[[Any], Any], form: list[Any]) -> Any:
    """The list with each item changed. `change` must alter none that has none of those texts."""
    # A part that is held many times could make its JSON fill the memory.
    data = plain_json(form) if type(form) is PlainList and _may_fit(form) else None
    if (items := items_in(data or b"")) is None:
        return [*map(change, form)]
    changed = list(form)
    for at in (found := holding(texts, items)):
        changed[at] = change(form[at])
    return measured(changed) if found else form


def _may_fit(plain: PlainList) -> bool:
    return plain.measures.size <= MAX_BODY_BYTES


@lru_cache(maxsize=16)
def _search_for(texts: frozenset[str]) -> tuple[set[bytes], Callable[[bytes], object]]:
    from ahocorasick_rs import BytesAhoCorasick

    # A lone surrogate is written as an escape.
    spelt = {compact_json(text)[1:-1].encode(errors="backslashreplace") for text in texts}
    return spelt, BytesAhoCorasick(spelt - {b""}).find_matches_as_indexes


def _rows(items: list[Any]) -> list[Any]:
    """The fields of each, if all are models that hold just those, in their order."""
    names = {kind: _field_names(kind) for kind in set(map(type, items))}
    if not all(names.values()):
        return items
    rows = [*map(vars, items)]
    with suppress(AttributeError):
        has_extras = any(map(attrgetter("__pydantic_extra__"), items))
        if not has_extras and [*map(tuple, rows)] == [*map(names.get, map(type, items))]:
            return rows
    return items


def _field_names(kind: Any) -> tuple[str, ...]:
    """Only of a model whose form is a dict of all its fields."""
    if not is_model(kind) or is_dataclass(kind) or hasattr(kind, "get_secret_value"):
        return ()
    is_special = getattr(kind, "__pydantic_root_model__", False) or excluded_fields(kind)
    return () if is_special else tuple(kind.model_fields)


def _as_plain(items: list[Any]) -> PlainList | None:
    if not (measures := _measure(items)):
        return None
    plain = PlainList(items)
    plain.measures = measures
    return plain


def _measure(value: Any) -> Measures | None:
    """A level at a time. None unless it is of JSON's own types alone."""
    level, room, size, floats = [value], _MOST_PARTS, 0, list[float]()
    for _ in range(_MOST_LEVELS):
        if not (met := set(map(type, level))) <= _PLAIN_OR_CONTAINERS:
            return None
        if float in met:
            floats += filter(float.__instancecheck__, level)
        # Most fields of a framework's message are None or empty.
        level = [*filter(None, level)]
        size += sum(map(length_hint, level))
        dicts = [*filter(dict.__instancecheck__, level)] if dict in met else []
        lists = [*filter(list.__instancecheck__, level)] if list in met else []
        if not (parts := sum(map(len, chain(dicts, lists)))):
            return Measures(size, _MOST_PARTS - room, floats)
        if (room := room - parts) < 0:
            return None
        # A dict gives its keys too unless each is exactly a `str`, and the count is then off.
        if len(level := gc.get_referents(*dicts, *lists)) != parts:
            return None
        size += sum(map(len, chain.from_iterable(dicts)))
    return None
