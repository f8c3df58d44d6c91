"""Which arguments are secrets, by what each tool validates them with."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from fednode.integrations.common.marking import Marking
from fednode.integrations.common.secret_schemas import (
    Bound,
    Schema,
    hidden,
    holds_secret,
    secrets_in,
)
from fednode.integrations.pydantic_ai import internals

JsonSchema = Mapping[str, Any]

# By a tool's name, in the whole process, since one agent's history may be given to another.
_WITH_SECRETS: dict[str, list[JsonSchema]] = {}


def schemas_with_secrets(validator: Any, offered: JsonSchema | None) -> list[JsonSchema]:
    """What the model is `offered` marks no excluded field, and an MCP tool has nothing else."""
    found = [] if validator is None else _marked(validator)
    return found or ([offered] if offered and holds_secret([Schema(offered, offered)]) else [])


def learn(name: str, validator: Any, offered: JsonSchema) -> None:
    for schema in schemas_with_secrets(validator, offered):
        if schema not in (known := _WITH_SECRETS.setdefault(name, [])):
            known.append(schema)


def schemas_of(name: str) -> list[JsonSchema]:
    return _WITH_SECRETS.get(name, [])


def bound(arguments: Mapping[str, Any], schemas: list[JsonSchema]) -> dict[str, Any]:
    """Arguments that are still JSON, with each secret marked for a digest."""
    marked = hidden(dict(arguments), [Schema(one, one) for one in schemas], Bound)
    if isinstance(marked, dict):
        return marked
    # The whole object is the secret, and a step still needs fields.
    return {name: Bound(value) for name, value in arguments.items()}


def with_excluded_bound(arguments: Mapping[str, Any], schema: Any) -> dict[str, Any]:
    """A function's own parameter with `exclude=True` is a plain value once it is validated."""
    return dict(arguments) | {
        name: Bound(value)
        for name in internals.excluded_parameters(schema)
        if (value := arguments.get(name)) is not None and not hasattr(value, "get_secret_value")
    }


def spelt_in(arguments: Any, schemas: list[JsonSchema]) -> list[Any]:
    """The secrets in a call as the model wrote it."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return []
    return [secret for schema in schemas for secret in secrets_in(arguments, schema)]


class _Lenient(Marking):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


@lru_cache(maxsize=1024)
def _marked(validator: Any) -> list[JsonSchema]:
    if (core := internals.core_schema_of(validator)) is None:
        return []
    schema = _Lenient().generate(core)
    return [schema] if holds_secret([Schema(schema, schema)]) else []
