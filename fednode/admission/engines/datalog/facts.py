"""The step as Datalog facts. A value that Datalog lacks is an error, never a missing fact."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from fednode.admission.engines.base import (
    BadPredicate,
    Reads,
)
from fednode.admission.engines.datalog.syntax import Atom, Constant, Variable
from fednode.admission.engines.exact_values import Unreadable, exact
from fednode.admission.engines.header_views import ENVELOPE_KEYS, NODE_KEYS, PARENT_KEYS
from fednode.text import choices

# The keys that a program names in each relation that it uses. None means any.
Wanted = Mapping[str, frozenset[str] | None]


class _Input(NamedTuple):
    variable: str
    terms: int
    keys: Collection[str] | None = None


def _flat(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key not in ("record", "envelope")]


# In a relation of two terms or more, the last two are a key and its value.
INPUTS = {
    "node": _Input("node", 2, _flat(NODE_KEYS)),
    "record": _Input("node", 2),
    "parent": _Input("parents", 3, _flat(PARENT_KEYS)),
    "envelope": _Input("envelope", 2, _flat(ENVELOPE_KEYS)),
    "field": _Input("fields", 2),
    "state": _Input("state", 2),
    "label": _Input("labels", 1),
    "approved": _Input("approved", 1),
    "total": _Input("totals", 2),
    "tool_call": _Input("tool_call", 1),
}
# A stored program may state these itself, and then they are its own.
MAY_BE_OWN = frozenset({"total", "tool_call"})


def wanted_by(atoms: Iterable[Atom]) -> Wanted:
    wanted: dict[str, frozenset[str] | None] = {}
    for atom in atoms:
        if atom.relation in INPUTS:
            key, known = _key(atom), wanted.get(atom.relation, frozenset())
            wanted[atom.relation] = None if key is None or known is None else known | {key}
    return wanted


def reads_of(wanted: Wanted) -> Reads:
    return Reads(
        frozenset(INPUTS[relation].variable for relation in wanted),
        fields=wanted.get("field", frozenset()),
        state=wanted.get("state", frozenset()),
        totals=wanted.get("total", frozenset()),
    )


def facts_of(wanted: Wanted, variables: Mapping[str, Any]) -> Iterator[Atom]:
    for relation, keys in wanted.items():
        for terms in _rows(relation, keys, variables[INPUTS[relation].variable]):
            yield Atom(relation, tuple(map(_constant, terms)))


def _key(atom: Atom) -> str | None:
    known = INPUTS[atom.relation].keys
    if len(atom.terms) == 1 or isinstance(key := atom.terms[-2], Variable):
        return None
    if not isinstance(key, str):
        raise BadPredicate(f"a key of `{atom.relation}` is text", line=atom.line)
    if known is not None and key not in known:
        message = f"`{atom.relation}` has no key {key!r:.60}. {choices(key, known)}"
        raise BadPredicate(message, line=atom.line)
    return key


def _rows(relation: str, keys: frozenset[str] | None, value: Any) -> Iterable[tuple[object, ...]]:
    named = INPUTS[relation].keys if keys is None else keys
    match relation:
        case "approved" | "tool_call":
            return [(value,)]
        case "label":
            return [(label,) for label in value]
        case "field" | "state" | "total":
            # A list is not spread: its one small item would pass a bound for all of them.
            return _pairs(value, named)
        case "record":
            return _spread(value["record"], named)
        case "parent":
            return ((one["ref"], *pair) for one in value for pair in _spread(one, named))
    return _spread(value, named)


def _pairs(values: Mapping[str, object], keys: Iterable[str] | None) -> list[tuple[str, object]]:
    return [(key, values[key]) for key in sorted(values if keys is None else keys) if key in values]


def _spread(values: Mapping[str, object], keys: Iterable[str] | None) -> list[tuple[str, object]]:
    return [
        (key, item)
        for key, value in _pairs(values, keys)
        for item in (value if isinstance(value, list | tuple) else [value])
    ]


def _constant(value: object) -> Constant:
    if isinstance(value, str):
        return str(exact(value))
    if isinstance(value, Decimal):
        if value != value.to_integral_value() or not -(2**63) <= value < 2**63:
            raise Unreadable("a decimal that Datalog would have to round")
        return int(value)
    if not isinstance(value, int):
        kind = "null" if value is None else f"a value of type {type(value).__name__}"
        raise Unreadable(f"{kind}, which Datalog cannot represent")
    if not -(2**63) <= value < 2**63:
        raise Unreadable("an integer beyond 64 bits")
    return value
