"""What a tool's schema says of the arguments of a call."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args, get_type_hints

from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import Secret, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

from fednode.graph.fields.json_forms import excluded_fields


def masked(tool: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """For arguments that no schema has turned into secrets."""
    names = secret_names(tool)
    return {
        name: Secret(value) if name in names and not hasattr(value, "get_secret_value") else value
        for name, value in given.items()
    }


def with_excluded_masked(tool: Any, parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Validation takes the arguments out of the model that excludes some of them."""
    names = _excluded(tool)
    return {
        name: Secret(value)
        if name in names and value is not None and not hasattr(value, "get_secret_value")
        else value
        for name, value in parsed.items()
    }


def as_text(tool: Any, given: Any) -> dict[str, Any]:
    """For an input that names no argument. The tool gets it as it is."""
    return {"input": Secret(given) if secret_names(tool) else given}


def without_secrets(tool: Any, error: Exception) -> Exception:
    """Pydantic quotes the input in its error, and a failed step's outcome holds that text."""
    if not isinstance(error, ValidationError) or not secret_names(tool):
        return error
    lines: Any = [
        {"type": PydanticCustomError(one["type"], one["msg"]), "loc": one["loc"], "input": None}
        for one in error.errors()
    ]
    return ValidationError.from_exception_data(error.title, lines, hide_input=True)


def secret_names(tool: Any) -> set[str]:
    """The arguments that are secrets or hold one, also by their aliases."""
    schema = tool.args_schema or tool.get_input_schema()
    names = {name for name, kind in _fields(schema).items() if _holds_secret(kind, set())}
    names |= _excluded(tool)
    for name in names & getattr(schema, "model_fields", {}).keys():
        alias = schema.model_fields[name].validation_alias
        for one in getattr(alias, "choices", [alias]):
            names.add(getattr(one, "path", [one])[0] or name)
    return names


def _excluded(tool: Any) -> set[str]:
    return {*excluded_fields(tool.args_schema or object), *_excluded_parameters(tool)}


def _excluded_parameters(tool: Any) -> list[str]:
    """LangChain drops `exclude` from the schema that it makes of a function."""
    function: Any = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return []
    hints = {name: one.annotation for name, one in parameters.items()}
    with suppress(NameError, TypeError):
        hints |= get_type_hints(function, include_extras=True)
    return [
        name
        for name, one in parameters.items()
        for part in (one.default, *get_args(hints[name]))
        if isinstance(part, FieldInfo) and part.exclude
    ]


def _fields(kind: Any) -> Mapping[str, Any]:
    if not isinstance(kind, type):
        return {}
    if fields := getattr(kind, "model_fields", None):
        return {name: field.annotation for name, field in fields.items()}
    if is_basemodel_subclass(kind):
        return get_all_basemodel_annotations(kind)
    with suppress(NameError, TypeError):
        return get_type_hints(kind)
    return {}


def _holds_secret(kind: Any, seen: set[type]) -> bool:
    if isinstance(kind, type):
        if kind in seen:
            return False
        seen.add(kind)
        if excluded_fields(kind):
            return True
    parts = (*get_args(kind), *_fields(kind).values())
    return hasattr(kind, "get_secret_value") or any(_holds_secret(one, seen) for one in parts)
