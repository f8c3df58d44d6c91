"""What a module declares that it reads, and the JSON that holds that and nothing more."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from fednode.admission.cel_values import Unreadable, exact
from fednode.admission.engine import VARIABLES, BadPredicate, Reads
from fednode.admission.spelling import choices
from fednode.admission.views import ENVELOPE_KEYS, NODE_KEYS, PARENT_KEYS
from fednode.graph.forms import to_text

READS_SECTION = "fednode.reads"

# For each variable, the keys that the module reads. None means all of it.
Declared = Mapping[str, frozenset[str] | None]

_PREAMBLE_BYTES = 8
_CUSTOM_SECTION = 0
_KEYS: Mapping[str, Collection[str]] = {
    "node": NODE_KEYS,
    "parents": PARENT_KEYS,
    "envelope": ENVELOPE_KEYS,
}


def declared_in(module: bytes) -> Declared:
    """For a binary module that is known to be valid."""
    sections = list(_sections_named(module, READS_SECTION.encode()))
    if not sections:
        example = f'(@custom "{READS_SECTION}" "fields.amount approved")'
        raise BadPredicate(f"it must declare what it reads in a custom section, as in {example}")
    try:
        words = b" ".join(sections).decode().split()
    except UnicodeDecodeError:
        raise BadPredicate(f"its section {READS_SECTION} is not UTF-8 text") from None
    keys: dict[str, set[str]] = {}
    for word in words:
        variable, dot, key = word.partition(".")
        if variable not in VARIABLES:
            raise BadPredicate(
                f"{variable!r:.60} is not a variable. {choices(variable, VARIABLES)}"
            )
        if dot and (not key or variable in ("labels", "approved")):
            raise BadPredicate(f"it cannot read {word!r:.60}. Declare `{variable}`")
        if dot and variable in _KEYS and key not in _KEYS[variable]:
            advice = choices(key, _KEYS[variable])
            raise BadPredicate(f"`{variable}` has no key {key!r:.60}. {advice}")
        keys.setdefault(variable, set()).add(key)
    return {name: None if "" in named else frozenset(named) for name, named in keys.items()}


def reads_of(declared: Declared) -> Reads:
    return Reads(
        frozenset(declared),
        fields=declared.get("fields", frozenset()),
        state=declared.get("state", frozenset()),
    )


def input_of(declared: Declared, variables: Mapping[str, object]) -> bytes:
    """Keys are sorted and spaces left out, so that the same step always burns the same fuel."""
    read = {name: _only(keys, variables[name]) for name, keys in declared.items()}
    data = exact(read, lambda decimal: decimal)
    with suppress(TypeError):
        return json.dumps(data, ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode()
    try:
        return to_text(data, "", sort_keys=True).encode()
    except TypeError:
        raise Unreadable("raw bytes, which JSON cannot hold") from None


def _only(keys: frozenset[str] | None, value: Any) -> object:
    if keys is None:
        return value
    if isinstance(value, list | tuple):
        return [_only(keys, item) for item in value]
    return {key: value[key] for key in sorted(keys) if key in value}


def _sections_named(module: bytes, name: bytes) -> Iterator[bytes]:
    position = _PREAMBLE_BYTES
    while position < len(module):
        kind = module[position]
        size, start = _leb128(module, position + 1)
        position = start + size
        if kind == _CUSTOM_SECTION:
            length, start = _leb128(module, start)
            if module[start : start + length] == name:
                yield module[start + length : position]


def _leb128(data: bytes, position: int) -> tuple[int, int]:
    """A number, and the position after it."""
    number = shift = 0
    while True:
        byte = data[position]
        number |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return number, position
