"""Which arguments are secrets, and the calls that spell them out."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter

from fednode.graph.forms import excluded_fields
from fednode.integrations.secret_schemas import Bound, Marking, Schema, hidden, holds_secret

# How `nest_handoff_history` writes an earlier call into the text of a message.
_NESTED_CALL = re.compile(r'^(\d+\. )(\{.*"arguments".*\})$', re.MULTILINE)


def marked_schema(adapter: TypeAdapter[Any] | None, offered: dict[str, Any]) -> dict[str, Any]:
    """With each secret marked. Without its type, there is only what the model is `offered`."""
    return offered if adapter is None else adapter.json_schema(schema_generator=Marking)


def takes_secret(schema: Mapping[str, Any]) -> bool:
    return holds_secret([Schema(schema, schema)]) or '"writeOnly": true' in json.dumps(
        schema, default=str
    )


def bound(arguments: dict[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """JSON arguments, with each secret marked for a digest."""
    marked = hidden(arguments, [Schema(schema, schema)], Bound)
    if isinstance(marked, dict):
        return marked
    # The whole object is the secret, and a step still needs fields.
    return {name: Bound(value) for name, value in arguments.items()}


def with_excluded_bound(arguments: dict[str, Any], model: Any) -> dict[str, Any]:
    """A function's arguments have been taken out of the `model` that excludes some of them."""
    return arguments | {
        name: Bound(value)
        for name in excluded_fields(model)
        if (value := arguments.get(name)) is not None and not hasattr(value, "get_secret_value")
    }


def mask_calls(recorded: Any, mask_for: Callable[[dict[str, Any]], str | None]) -> None:
    """Replaces the arguments of each call for which `mask_for` gives a text."""

    def mask(item: dict[str, Any]) -> bool:
        if "arguments" not in item or (text := mask_for(item)) is None:
            return False
        item["arguments"] = text
        return True

    def in_line(line: re.Match[str]) -> str:
        try:
            call = json.loads(line[2])
        except (ValueError, RecursionError):
            return line[0]
        return line[1] + json.dumps(call, ensure_ascii=False) if mask(call) else line[0]

    for item in recorded if isinstance(recorded, list) else ():
        if isinstance(item, dict):
            mask(item)
            if item.get("role") == "assistant" and isinstance(item.get("content"), str):
                item["content"] = _NESTED_CALL.sub(in_line, item["content"])
