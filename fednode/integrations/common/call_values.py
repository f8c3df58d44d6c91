"""A call's arguments and its result, as values that fields can store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fednode.errors import UnencodableField
from fednode.graph.fields.argument_types import types_of, unmarked
from fednode.graph.fields.json_forms import Former, PlainList, measured_form, to_text, type_name
from fednode.graph.fields.values import TYPES_FIELD, Unencodable


def arguments(given: Mapping[str, Any], *, typed: bool = True) -> dict[str, Any]:
    """Raises `UnencodableField`, naming an argument that an approval could not be bound to.

    The values are for a proposal. They are JSON, but for a `Decimal` and a `Secret`. Unless
    `typed` is false, a reserved field binds their classes and what else their forms leave out.
    """
    fields = {}
    for name, value in given.items():
        try:
            fields[name] = (
                value if isinstance(value, bytes | PlainList) else Former(loose=True).form(value)[0]
            )
        except (TypeError, ValueError) as error:
            raise UnencodableField(
                f"the argument {name!r} cannot be bound: {error}",
                remedy="Pass JSON, a dataclass or a model, and keep other objects in a closure.",
            ) from None
    if not typed:
        return unmarked(fields)
    if types := types_of(given):
        fields[TYPES_FIELD] = types
    return fields


def with_history(given: Mapping[str, Any]) -> dict[str, Any]:
    """Untyped `arguments` that may hold a chat. Encode them at once, since they are no copies."""
    return arguments({name: measured_form(value) for name, value in given.items()}, typed=False)


def result(value: Any) -> Any:
    """Never raises, since the effect has happened. What lost a part is an `Unencodable`."""
    if isinstance(value, bytes):
        return value
    former = Former(loose=True, stand_in=type_name)
    try:
        form, _ = former.form(value)
        return Unencodable(to_text(form, "")) if former.has_stand_in else form
    except Exception:  # The value's own code may fail too.
        return Unencodable(type_name(value))
