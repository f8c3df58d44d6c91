"""Which arguments are secrets, and the calls that spell them out."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Set
from itertools import compress, repeat
from operator import contains, not_
from typing import Any

from pydantic import TypeAdapter

from fednode.graph.fields.histories import places
from fednode.graph.fields.json_forms import excluded_fields, texts_in
from fednode.integrations.common.marking import Marking
from fednode.integrations.common.secret_schemas import (
    Bound,
    Schema,
    hidden,
    holds_secret,
    secrets_in,
)
from fednode.sdk.client import secret_maskers, seen_secrets
from fednode.sdk.client.secret_fields import in_texts

# How `nest_handoff_history` writes an earlier call into the text of a message.
_NESTED = '"arguments"'
_NESTED_CALL = re.compile(r'^(\d+\. )(\{.*"arguments".*\})$', re.MULTILINE)
# Those that hold a secret. A process that resumes has seen no call, and has only the history.
_SCHEMAS: list[Mapping[str, Any]] = []


def marked_schema(adapter: TypeAdapter[Any] | None, offered: dict[str, Any]) -> dict[str, Any]:
    """With each secret marked. Without its type, there is only what the model is `offered`."""
    return offered if adapter is None else adapter.json_schema(schema_generator=Marking)


def takes_secret(schema: Mapping[str, Any]) -> bool:
    if holds_secret([Schema(schema, schema)]):
        if schema not in _SCHEMAS:
            _SCHEMAS.append(schema)
        return True
    return '"writeOnly": true' in json.dumps(schema, default=str)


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


def mask_calls(
    recorded: Any, mask_for: Callable[[dict[str, Any]], str | None], harmless: Set[str]
) -> list[str]:
    """Replaces the arguments of each call for which `mask_for` gives a text, and returns the
    secrets among them. It gives none for a call to a `harmless` tool.

    It changes the list, and none of the items, which may be the framework's own.
    """
    found: list[Any] = []

    def masked(item: dict[str, Any]) -> dict[str, Any]:
        if "arguments" not in item or (text := mask_for(item)) is None:
            return item
        found.extend(_secrets_of(item))
        return item | {"arguments": text}

    def in_line(line: re.Match[str]) -> str:
        try:
            call = json.loads(line[2])
        except (ValueError, RecursionError):
            return line[0]
        new = masked(call)
        return line[0] if new is call else line[1] + json.dumps(new, ensure_ascii=False)

    for at in _suspects(recorded, harmless) if isinstance(recorded, list) else ():
        if isinstance(item := recorded[at], dict):
            if "arguments" in item:
                item = recorded[at] = masked(item)
            said = item.get("content")
            if isinstance(said, str) and item.get("role") == "assistant" and _NESTED in said:
                recorded[at] = item | {"content": _NESTED_CALL.sub(in_line, said)}
    return [*texts_in(found)]


def taught_to(lineage: str, found: list[str], recorded: Any) -> Any:
    """The client then masks them in any text. More than a run remembers are masked here."""
    seen_secrets.remember(lineage, found)
    spelt = seen_secrets.spellings(found)
    if not spelt or set(seen_secrets.known_in(lineage)).issuperset(spelt):
        return recorded
    replace = seen_secrets.replacer(spelt, lambda _: "<secret>")
    return in_texts(recorded, replace, spelt, is_text=False)


def _suspects(items: list[Any], harmless: Set[str]) -> Iterable[int]:
    """The places of those that may hold a call to any other tool."""
    if not {dict}.issuperset(map(type, items)):
        return range(len(items))
    calls = places(map(contains, items, repeat("arguments")))
    names = map(str, map(dict.get, map(items.__getitem__, calls), repeat("name")))
    contents: list[Any] = [*map(dict.get, items, repeat("content"))]
    texts = places(map(str.__instancecheck__, contents))
    return {
        *compress(calls, map(not_, map(harmless.__contains__, names))),
        *compress(texts, map(contains, map(contents.__getitem__, texts), repeat(_NESTED))),
    }


def _secrets_of(call: Mapping[str, Any]) -> list[Any]:
    """By each schema that declares all of its arguments."""
    try:
        arguments = json.loads(call["arguments"])
        fitting = [one for one in _SCHEMAS if set(arguments) <= set(one.get("properties") or ())]
    except (KeyError, TypeError, ValueError, RecursionError):
        return []
    return [secret for schema in fitting for secret in secrets_in(arguments, schema)]


def _marked(form: Any) -> Any:
    """For a conversation's items that a program records itself."""
    if isinstance(form, list):
        return [_marked(one) for one in form]
    if not isinstance(form, dict):
        return form
    if form.get("type") == "function_call" and (found := _secrets_of(form)):
        # The secrets are listed on their own, so that the run knows them in other text.
        return form | {"arguments": Bound([*found, form["arguments"]])}
    return {key: _marked(one) for key, one in form.items()}


def _cues(text: bytes, _lineage: str, _steps: object) -> list[str]:
    """The key of an argument that a schema declares, or an escape that could spell one."""
    if not _SCHEMAS or b'"function_call"' not in text:
        return []
    names = {str(name) for one in _SCHEMAS for name in one.get("properties") or ()}
    return ["\\u", *(f'"{one}"' if one.isidentifier() else "function_call" for one in names)]


# First, since another finder would hide the arguments whole.
secret_maskers.FINDERS.insert(0, secret_maskers.Finder(_cues, lambda form, _is_text: _marked(form)))
