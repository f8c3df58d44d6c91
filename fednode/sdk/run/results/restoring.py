"""What a recorded outcome gives a second run: its value with its Python types, or its error.

Invariant: a recorded name never loads code. It can only pick a class that the program has.
"""

from __future__ import annotations

import ast
import base64
import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import zip_longest
from pathlib import PurePath
from typing import Any, get_args, get_type_hints
from uuid import UUID
from zoneinfo import ZoneInfo

from fednode.errors import Erased, NotResumable, StepFailed
from fednode.graph.fields.json_forms import TEXT_MODULES, Shape, is_model, name_of
from fednode.graph.fields.values import TYPES_FIELD, Unencodable, decode_value
from fednode.graph.node import Node
from fednode.sdk.client.secret_fields import SECRET_SHAPE

RESULT_FIELD = "result"

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_FROM_TEXT: dict[str, Callable[[Any], Any]] = {
    "decimal": Decimal,
    "date": date.fromisoformat,
    "uuid": UUID,
    "bytes": base64.urlsafe_b64decode,
}


def result_of(outcome: Node, function: object = None) -> Any:
    """Returns or raises what the step did. `function` is the step's, for its annotation."""
    value = recorded_value(outcome, function)
    if (failure := failure_of(outcome)) is not None:
        raise failure
    return value


def notes_of(outcome: Node) -> dict[str, Any]:
    """What the first run noted of its result, beside the value."""
    for field in outcome.encoded_fields:
        if field.name == TYPES_FIELD and not field.commitment:
            notes = decode_value(field)
            return notes if isinstance(notes, dict) else {"shape": ["what was not recorded"]}
    return {}


def recorded_value(outcome: Node, function: object = None) -> Any:
    if outcome.erased:
        raise Erased(f"{outcome.erased[0]!r} of {outcome.ref} was erased, so it cannot be resumed")
    fields, notes = outcome.fields, notes_of(outcome)
    if outcome.record["status"] != "ok" and not notes:
        return None
    is_result = notes or fields.keys() == {RESULT_FIELD}
    result = fields.get(RESULT_FIELD) if is_result else fields or None
    if isinstance(result, Unencodable):
        raise NotResumable(f"only the repr of the result is on record, in {outcome.ref}")
    if "shape" not in notes:
        is_given = outcome.record["resolved"]
        return as_annotated(result, return_annotation(function)) if is_given else result
    if notes["shape"] == SECRET_SHAPE:
        raise NotResumable(f"the result in {outcome.ref} contained a secret, which is never stored")
    try:
        return Reviver(return_annotation(function)).revive(result, notes["shape"])
    except Exception as error:  # The class's own code may fail too.
        raise NotResumable(
            f"the result in {outcome.ref} cannot be given its type: {error}",
            remedy="Import its class, as the first run had it, before the step.",
        ) from None


def failure_of(outcome: Node) -> StepFailed | None:
    """None also for a failure that the function returned, and did not raise."""
    if outcome.record["status"] == "ok" or notes_of(outcome).get("returned"):
        return None
    fields = outcome.fields
    return _failure(outcome, str(fields.get("error", "")), str(fields.get("error_type", "")))


def _failure(outcome: Node, error: str, error_type: str) -> StepFailed:
    """It is also of the first error's type, so that the program's handlers catch it again."""
    original = imported(error_type)
    kind: Any = StepFailed
    if isinstance(original, type) and issubclass(original, Exception):
        with suppress(TypeError):
            mixed: Any = type(StepFailed.__name__, (StepFailed, original), {})
            mixed.__new__(mixed)
            kind = mixed
    failure: StepFailed = kind.__new__(kind)
    failure.args = (error,)
    failure.error, failure.error_type = error, error_type
    failure.add_note(f"This is the recorded failure of {outcome.name!r}: {outcome.ref}")
    return failure


class Reviver:
    def __init__(self, annotation: object = None) -> None:
        """A class in `annotation` comes before any other of its name."""
        self._classes = {name_of(kind): kind for kind in _classes_in(annotation)}

    def revive(self, form: Any, shape: Shape) -> Any:
        if shape is None:
            return form
        name, *inner = shape
        if name in _FROM_TEXT:
            return _FROM_TEXT[name](form)
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](self._each(form, inner))
        match name:
            case "datetime":
                moment = datetime.fromisoformat(form)
                return moment.astimezone(ZoneInfo(inner[0])) if inner[0] else moment
            case "time":
                clock = time.fromisoformat(form)
                return clock.replace(tzinfo=ZoneInfo(inner[0])) if inner[0] else clock
            case "timedelta":
                return as_annotated(form, timedelta)
            case "literal":
                is_named = form.lstrip("-") in ("inf", "nan")
                return self.revive(float(form) if is_named else ast.literal_eval(form), inner[0])
            case "dict":
                return self._values(form, inner)
            case "keyed":
                keys = self._each(form, inner[0])
                return dict(zip(keys, self._each(form.values(), inner[1:]), strict=True))
        return self._instance(self._class(name), form, inner)

    def _each(self, forms: Any, shapes: list[Shape]) -> list[Any]:
        return [self.revive(form, shape) for form, shape in zip_longest(forms, shapes)]

    def _values(self, form: dict[str, Any], shapes: list[Shape]) -> dict[str, Any]:
        return dict(zip(form, self._each(form.values(), shapes), strict=True))

    def _instance(self, kind: Any, form: Any, inner: list[Any]) -> Any:
        if issubclass(kind, Enum):
            return kind(self.revive(form, inner[0]))
        if dataclasses.is_dataclass(kind):
            return self._dataclass(kind, form, inner[1:])
        if is_model(kind):
            parts = {"root": form} if kind.__pydantic_root_model__ else form
            return _model(kind, self._values(parts, inner[1:]), inner[0])
        if issubclass(kind, tuple) and hasattr(kind, "_make"):
            return kind._make(self._each(form, inner))
        if issubclass(kind, PurePath) or kind.__module__ in TEXT_MODULES:
            return kind(form)
        raise TypeError(f"{name_of(kind)} is no class of values")

    def _dataclass(self, kind: Any, form: dict[str, Any], shapes: list[Shape]) -> Any:
        fields = dataclasses.fields(kind)
        if form.keys() != {field.name for field in fields}:
            raise TypeError(f"{name_of(kind)} has other fields now")
        made = object.__new__(kind)
        if hasattr(kind, "__post_init__"):
            # For what it derives. The fields are set again, so that none is changed twice.
            with suppress(Exception):
                given = self._values(copy.deepcopy(form), shapes)
                made = kind(**{field.name: given[field.name] for field in fields if field.init})
        for name, value in self._values(form, shapes).items():
            object.__setattr__(made, name, value)
        return made

    def _class(self, name: str) -> type:
        if name not in self._classes:
            self._classes[name] = _loaded_class(name)
        return self._classes[name]


def imported(name: str) -> object:
    """What `module:path` names, if the program has imported it."""
    module, _, path = name.rpartition(":")
    found: object = sys.modules.get(module or "builtins")
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def return_annotation(function: object) -> object:
    try:
        return get_type_hints(function).get("return")
    except Exception:  # An annotation is any expression, and may name what is not there.
        return None


def as_annotated(value: Any, annotation: object) -> Any:
    """For JSON that has no shape, as an operator gives. What does not fit stays as it is."""
    import msgspec

    def build(kind: Any, given: Any) -> Any:
        if is_model(kind):
            return kind.model_validate(given)
        return kind(given) if issubclass(kind, PurePath) else given

    try:
        return value if annotation is None else msgspec.convert(value, annotation, dec_hook=build)
    except (TypeError, ValueError, NameError, msgspec.ValidationError):
        return value


def _model(kind: Any, values: dict[str, Any], unset: list[int]) -> Any:
    """With no validator, since each has run on these values once."""
    declared = kind.model_fields
    lost = kind.model_config.get("extra") != "allow" and values.keys() - declared.keys()
    if lost or any(field.is_required() for name, field in declared.items() if name not in values):
        raise TypeError(f"{name_of(kind)} has other fields now")
    given = {name for at, name in enumerate(values) if at not in unset}
    made = kind.model_construct(_fields_set=given, **values)
    vars(made).update({name: value for name, value in values.items() if name in declared})
    return made


def _loaded_class(name: str) -> type:
    if isinstance(found := imported(name), type):
        return found
    # One that a function defines, or a generic one, is in no module's names.
    pending: list[type] = [object]
    seen, named = {id(object)}, []
    while pending:
        below: list[type] = type.__subclasses__(pending.pop())
        for kind in below:
            if id(kind) not in seen:
                seen.add(id(kind))
                pending.append(kind)
                if name.endswith(kind.__qualname__) and name_of(kind) == name:
                    named.append(kind)
    if not named:
        raise LookupError(f"the program has not imported {name}")
    # A class lists its subclasses oldest first.
    return named[-1]


def _classes_in(annotation: object) -> Iterator[type]:
    if isinstance(annotation, type):
        yield annotation
    for inner in get_args(annotation):
        yield from _classes_in(inner)
