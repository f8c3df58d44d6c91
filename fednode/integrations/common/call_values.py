"""A call's arguments and its result, as values that fields can store."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fednode.errors import UnencodableField
from fednode.graph.fields.argument_types import types_of, unmarked
from fednode.graph.fields.histories import measured_form
from fednode.graph.fields.json_forms import Former, to_text, type_name
from fednode.graph.fields.values import TYPES_FIELD, Unencodable

FormOf = Callable[[Any, Former], Any]


def arguments(given: Mapping[str, Any], *, typed: bool = True) -> dict[str, Any]:
    """Raises `UnencodableField`, naming an argument that an approval could not be bound to.

    The values are for a proposal. They are JSON, but for a `Decimal` and a `Secret`. Unless
    `typed` is false, a reserved field binds their classes and what else their forms leave out.
    """
    return _arguments(given, _walked, typed)


def with_history(given: Mapping[str, Any], *, typed: bool = False) -> dict[str, Any]:
    """`arguments` that may hold a chat. Encode them at once, since they are no copies."""
    return _arguments(given, measured_form, typed)


def result(value: Any) -> Any:
    """Never raises, since the effect has happened. What lost a part is an `Unencodable`."""
    return _result(value, _walked)


def history_result(value: Any) -> Any:
    """A `result` that may be a chat. Encode it at once, since its messages are no copies."""
    return _result(value, measured_form)


def _arguments(given: Mapping[str, Any], form_of: FormOf, typed: bool) -> dict[str, Any]:
    fields = {}
    for name, value in given.items():
        try:
            fields[name] = value if isinstance(value, bytes) else form_of(value, Former(loose=True))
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


def _result(value: Any, form_of: FormOf) -> Any:
    if isinstance(value, bytes):
        return value
    former = Former(loose=True, stand_in=type_name)
    try:
        form = form_of(value, former)
        return Unencodable(to_text(form, "")) if former.has_stand_in else form
    except Exception:  # The value's own code may fail too.
        return Unencodable(type_name(value))


def _walked(value: Any, former: Former) -> Any:
    return former.form(value)[0]
