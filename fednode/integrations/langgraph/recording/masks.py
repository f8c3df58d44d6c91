"""Keeps a tool's secret arguments out of the messages that spell out a call to it.

The model writes them as plain text, and the history may reach any graph. So the schemas are kept
for the whole process, by the tool's name.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.tools import BaseTool

from fednode.graph.fields.argument_types import Types
from fednode.graph.fields.histories import PlainList, each_holding, measured_form
from fednode.graph.fields.json_forms import CALL_MASKS, DIGEST_PREFIX, Former, texts_in, to_text
from fednode.graph.fields.secret_places import MOST_STEPS
from fednode.graph.fields.values import TYPES_FIELD, Unencodable
from fednode.graph.node import Node
from fednode.integrations.common import call_values
from fednode.integrations.common.marking import Marking
from fednode.integrations.common.secret_schemas import (
    Bound,
    Hide,
    Schema,
    bound_once,
    hidden,
    holds_secret,
    options_of,
    parts_under,
)
from fednode.integrations.langgraph.recording.tool_arguments import secret_names
from fednode.sdk.client import secret_maskers, seen_secrets
from fednode.sdk.client.client import node_from
from fednode.sdk.client.secret_fields import in_texts

MASK = "<secret>"
# Where LangChain and the providers put a call's arguments, beside its `name`.
_ARGUMENTS = ("args", "arguments", "input", "partial_json")
# Where LangGraph, LangChain's review of calls and Pydantic quote them in a text.
_QUOTES = [
    (re.compile(names), re.compile(quote, re.DOTALL))
    for names, quote in (
        (r"Error \w+ tool '([^']+)' with kwargs ", r"(?<= with kwargs ).*?(?= with error:\n|\Z)"),
        (r"\n\nTool: (.+)\nArgs: ", r"(?<=\nArgs: ).*"),
        (r"validation errors? for (\S+)\n", r"(?<=input_value=).*?(?=, input_type=|\Z)"),
    )
]
_CALLED = re.compile(rb'\{"name":("(?:[^"\\]|\\.)*+"),"args":')
_MOST_LOOKED_UP = 4096
_MOST_SCHEMAS = 256

# The lineages and the unknown tools whose steps have been looked for.
_LOOKED_UP: set[tuple[str, str]] = set()
_SCHEMAS: dict[str, list[Mapping[str, Any]]] = {}
# The tools of which no run's steps can say more.
_SETTLED: set[str] = set()
# For a tool that has not been met, the schemas among those which hide what may be a secret.
_GUESSED: dict[str, list[Mapping[str, Any]]] = {}
_TAKE_SECRETS: set[str] = set()
_MET: WeakValueDictionary[int, BaseTool] = WeakValueDictionary()


def learn(tool: Any) -> None:
    if isinstance(tool, BaseTool) and _MET.get(id(tool)) is not tool:
        # A tool with no JSON schema cannot be offered to a model.
        with suppress(Exception):
            schema: Any = tool.tool_call_schema
            if not isinstance(schema, dict):
                schema = schema.model_json_schema(schema_generator=Marking)
            _learn(tool.name, schema)
            # Or the rules would not see the tool's plain arguments.
            if guesses := set(map(id, _GUESSED.get(tool.name, ()))):
                kept = [one for one in _SCHEMAS[tool.name] if id(one) not in guesses]
                _SCHEMAS[tool.name] = kept if schema in kept else [*kept, schema]
                _GUESSED.pop(tool.name)
        # It does not mark every secret, such as an excluded parameter, or one under an alias.
        with suppress(Exception):
            schemas = options_of(Schema(one, one) for one in _SCHEMAS.get(tool.name, ()))
            names = [
                one for one in secret_names(tool) if not holds_secret(parts_under(schemas, one))
            ]
            if names:
                _learn(tool.name, {"properties": {one: {"writeOnly": True} for one in names}})
        _MET[id(tool)] = tool


def learn_offered(parameters: Mapping[str, Any]) -> None:
    """From a model's call, since middleware may add a tool that the graph does not refer to."""
    offered = parameters.get("tools")
    for one in offered if isinstance(offered, list | tuple) else ():
        learn(one)
        described = one.get("function", one) if isinstance(one, Mapping) else None
        if isinstance(described, Mapping) and isinstance(name := described.get("name"), str):
            _learn(name, described.get("parameters") or described.get("input_schema"))


def _learn(name: str, schema: Any, *, settles: bool = True) -> None:
    if not isinstance(schema, Mapping):
        return
    if schema not in (known := _SCHEMAS.setdefault(name, [])):
        known.append(schema)
        if holds_secret([Schema(schema, schema)]):
            _TAKE_SECRETS.add(name)
            CALL_MASKS[name] = masked
            secret_maskers.add(secret_maskers.Masker(_function_argument, _function_result))
    if settles:
        _SETTLED.add(name)


def _cues(text: bytes, lineage: str, steps: secret_maskers.SecretSteps) -> list[str]:
    """For a tool that this process has not met, its steps in the run say what was a secret."""
    called = {json.loads(name) for name in set(_CALLED.findall(text))}
    if unknown := {one for one in called - _SETTLED if (lineage, one) not in _LOOKED_UP}:
        found = [*map(node_from, steps(unknown))]
        for name in unknown:
            _learn_from(name, [step for step in found if step.name == name])
        if len(_LOOKED_UP) > _MOST_LOOKED_UP:
            _LOOKED_UP.clear()
        _LOOKED_UP.update((lineage, one) for one in unknown)
    return list(_TAKE_SECRETS)


def _learn_from(name: str, steps: list[Node]) -> None:
    """An argument is hidden whole if a step that is erased, or was left out, may say more of it."""
    for step in steps:
        if holds_secret([Schema(one := _schema_of(step.fields), one)]):
            _learn(name, one, settles=False)
    unsure = {field for step in steps for field in step.erased}
    is_too_many = len(steps) >= MOST_STEPS or len(_SCHEMAS.get(name, ())) > _MOST_SCHEMAS
    guess: dict[str, Any]
    if is_too_many and (unsure or name in _TAKE_SECRETS):
        guess = {"additionalProperties": {"writeOnly": True}}
    elif unsure:
        plain: dict[str, Any] = {field: {} for step in steps for field in step.fields}
        guess = {"properties": plain | {field: {"writeOnly": True} for field in unsure}}
    else:
        return
    if guess not in _SCHEMAS.get(name, ()):
        _GUESSED.setdefault(name, []).append(guess)
    _learn(name, guess, settles=is_too_many)


def _schema_of(recorded: Any) -> dict[str, Any]:
    if isinstance(recorded, dict):
        return {"properties": {key: _schema_of(one) for key, one in recorded.items()}}
    if isinstance(recorded, list):
        return {"prefixItems": [_schema_of(one) for one in recorded]}
    return {"writeOnly": True} if str(recorded).startswith(DIGEST_PREFIX) else {}


def _marked(form: Any, is_text: bool) -> Any:
    def spelt(quote: str) -> str:
        return to_text(Former(loose=True).form(bound_once(quote))[0])[1:-1]

    return _in_quotes(_in_calls(form, bound_once), spelt, is_text=is_text)


secret_maskers.FINDERS.append(secret_maskers.Finder(_cues, _marked))


def bound(name: str, arguments: Any) -> Any:
    """A tool's arguments before validation, with each secret marked as one."""
    return _in_arguments(name, arguments, Bound) if isinstance(arguments, dict) else arguments


def bound_calls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A step's arguments, which may hold calls. Its approval must bind their secrets too."""
    if not _TAKE_SECRETS:
        return dict(fields)
    # A long history is left for the client, which binds its calls without walking the rest.
    histories = {name: one for name, one in fields.items() if type(one) is PlainList}
    forms = {
        name: _in_calls(one, Bound)
        for name, one in fields.items()
        if name != TYPES_FIELD and name not in histories
    }
    return (
        call_values.arguments(forms, typed=False)
        | histories
        | {TYPES_FIELD: fields.get(TYPES_FIELD, Types())}
    )


def masked(form: Any) -> Any:
    """An output's form, with a mask for each secret of each call, also where a message says it.

    A step's fields are left for the client to bind.
    """
    if not _TAKE_SECRETS or (isinstance(form, dict) and isinstance(form.get(TYPES_FIELD), Types)):
        return form
    found: list[Any] = []

    def hide(secret: Any) -> str:
        found.append(secret)
        return MASK

    form = _in_quotes(_in_calls(form, hide), lambda _: MASK, is_text=True)
    spelt = seen_secrets.spellings(texts_in(found))
    replace = seen_secrets.replacer(spelt, lambda _: MASK)
    return in_texts(form, replace, spelt, is_text=False) if spelt else form


def result(value: Any, form_of: Callable[[Any], Any] = call_values.result) -> Any:
    """As `call_values.result`, with masks also in what is recorded as text."""
    form = form_of(value)
    if isinstance(form, Unencodable) and _TAKE_SECRETS:
        with suppress(Exception):
            former = Former(loose=True, stand_in=lambda one: call_values.result(one).strip('"'))
            return Unencodable(to_text(masked(former.form(value)[0]), ""))
    return masked(form)


def hides_part_of(value: Any) -> bool:
    # In lists, a NaN is equal to itself.
    return bool(_TAKE_SECRETS) and [result(value)] != [call_values.result(value)]


def as_text(value: Any) -> Unencodable:
    form = result(value)
    return form if isinstance(form, Unencodable) else Unencodable(to_text(form, ""))


def _function_argument(value: Any) -> Any:
    try:
        form = measured_form(value, Former(loose=False))
    except (TypeError, ValueError):
        # Bytes hold no call, and the proposal refuses anything else that has no form.
        return value
    marked = _in_calls(form, Bound)
    return value if [marked] == [form] else marked


def _function_result(value: Any) -> Any:
    """As text, since the log must not give back a call that has a mask for its secret."""
    return as_text(value) if hides_part_of(value) else value


def _in_calls(form: Any, hide: Hide) -> Any:
    if isinstance(form, list):
        return each_holding(_TAKE_SECRETS, lambda one: _in_calls(one, hide), form)
    if not isinstance(form, dict) or isinstance(form, Types):
        return form
    name = form.get("name")
    is_call = isinstance(name, str) and name in _TAKE_SECRETS
    return {
        key: _in_arguments(str(name), one, hide)
        if is_call and key in _ARGUMENTS
        else _in_calls(one, hide)
        for key, one in form.items()
    } | _parse_error(form if is_call else {}, hide)


def _parse_error(call: Mapping[str, Any], hide: Hide) -> dict[str, Any]:
    """The error of a call that is not JSON quotes its arguments."""
    return {"error": hide(call["error"])} if call.get("error") and "args" in call else {}


def _in_quotes(form: Any, hide: Callable[[str], str], *, is_text: bool) -> Any:
    """Not in a tool's plain argument, where a made-up quote would hide text from the rules."""

    def replace(text: str) -> str:
        for names, quote in _QUOTES:
            if _TAKE_SECRETS.intersection(names.findall(text)):
                return quote.sub(lambda match: hide(match[0]), text)
        return text

    return in_texts(form, replace, _TAKE_SECRETS, is_text=is_text)


def _in_arguments(name: str, arguments: Any, hide: Hide) -> Any:
    if name not in _TAKE_SECRETS:
        return arguments
    return hidden(arguments, [Schema(one, one) for one in _SCHEMAS[name]], hide)
