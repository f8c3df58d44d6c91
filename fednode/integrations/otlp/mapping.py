"""A span as an observed step and its outcome.

Nesting is not data flow. So a step's one edge goes to the enclosing span's step, never to its
outcome, takes no field, and is named for what it is by a label, which no disclosure withholds.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from fednode.errors import LimitExceeded
from fednode.graph import kinds
from fednode.graph.fields.values import MAX_NESTING, check_new_fields
from fednode.graph.limits.json_values import has_too_many_values
from fednode.graph.names import MAX_NAME_CHARS
from fednode.graph.proposal import Proposal
from fednode.integrations.otlp.spans import Span
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api

_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content", "embeddings", "call_llm")
_MODELS = ("gen_ai.request.model", "llm.model_name", "embedding.model_name")
# A field, and the attributes that it may come from, in order of preference.
_INPUTS = {
    "input": ("input.value", "gen_ai.tool.call.arguments", "gen_ai.prompt"),
    "messages": ("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt"),
    "instructions": ("gen_ai.system_instructions",),
    "model": _MODELS,
}
_OUTPUTS = {
    "output": ("output.value", "gen_ai.tool.call.result", "gen_ai.completion", "gen_ai.output"),
    "messages": ("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion"),
    "documents": ("retrieval.documents", "reranker.output_documents"),
}
_ABOUT_THE_RESULT = (
    "output.",
    "error.",
    "llm.token_count.",
    "llm.cost.",
    "gen_ai.usage.",
    "gen_ai.response.",
    *(source for sources in _OUTPUTS.values() for source in sources),
)
_LIST_ITEM = re.compile(r"(.+?)\.([0-9]{1,9})\.(?:message\.|document\.)?(.+)", re.DOTALL)
_UNFIT_FOR_A_NAME = re.compile("[\0\ud800-\udfff]")


def run_of(span: Span, lineage: str) -> str:
    return f"{lineage}/{span.trace}"


def proposals_for(span: Span, lineage: str, actor: str | None) -> api.CommitRequest:
    """The step, which `placed` has yet to tie to its parent, and the outcome."""
    # Texts that each fit once unpacked may hold too many values together. As text they do not.
    with suppress(LimitExceeded):
        return _pair(span, lineage, actor, unpack=True)
    return _pair(span, lineage, actor, unpack=False)


def _pair(span: Span, lineage: str, actor: str | None, *, unpack: bool) -> api.CommitRequest:
    rest = dict(span.attributes)
    inputs, outputs = _take(rest, _INPUTS, unpack=unpack), _take(rest, _OUTPUTS, unpack=unpack)
    after = {name: rest.pop(name) for name in list(rest) if name.startswith(_ABOUT_THE_RESULT)}
    identity = {"name": span.name, "trace_id": span.trace, "span_id": span.id}
    if span.parent:
        identity["parent_span_id"] = span.parent
    inputs["span"] = identity | {"started": _time(span.start)} | span.context
    outputs["span"] = {"status": span.status, "ended": _time(span.end)}
    extras: list[tuple[dict[str, Any], str, object]] = [
        (inputs, "other_attributes", rest),
        (outputs, "other_attributes", after),
        (outputs, "span_events", span.events),
        (outputs, "error" if span.status == "error" else "note", span.message),
    ]
    for fields, field, value in extras:
        if value:
            fields[field] = value
    run, key, name = run_of(span, lineage), keys.span(span.id), _name(span)
    status = {"status": "failed" if span.status == "error" else "ok"}
    step = Proposal(_kind(span), run, name, (), inputs, key, actor, observed=True)
    outcome = Proposal(
        kinds.OUTCOME,
        run,
        name,
        [key],
        outputs,
        keys.span_outcome(span.id),
        actor,
        record=status,
        observed=True,
    )
    pair = api.CommitRequest(proposals=[step.encode(), outcome.encode()])
    for proposal in pair.proposals:
        check_new_fields(list(proposal.fields))
    return pair


def _kind(span: Span) -> str:
    attributes = span.attributes
    if (declared := attributes.get("openinference.span.kind")) is not None:
        asks_a_model = str(declared).upper() in ("LLM", "EMBEDDING")
    elif (operation := attributes.get("gen_ai.operation.name")) is not None:
        asks_a_model = operation in _MODEL_OPERATIONS
    else:
        asks_a_model = any(name in attributes for name in _MODELS)
    return kinds.PROMPT if asks_a_model else kinds.TOOL


def _name(span: Span) -> str:
    """The field `span` has the exact name. A header takes only a short, clean one."""
    choices = (*map(span.attributes.get, ("gen_ai.tool.name", "tool.name")), span.name)
    name = next((one for one in choices if isinstance(one, str) and one.strip()), "unnamed span")
    return _UNFIT_FOR_A_NAME.sub("\ufffd", name[:MAX_NAME_CHARS])


def _take(
    attributes: dict[str, Any], wanted: dict[str, tuple[str, ...]], *, unpack: bool
) -> dict[str, Any]:
    """Moves values out of `attributes`, so that erasing a field leaves no second copy."""
    lists: dict[str, dict[str, tuple[int, str]]] = defaultdict(dict)
    for name in attributes:
        if item := _LIST_ITEM.fullmatch(name):
            lists[item[1]][name] = int(item[2]), item[3]
    fields = {}
    for field, sources in wanted.items():
        for source in sources:
            if source in attributes:
                value = attributes.pop(source)
                fields[field] = _unpacked(value) if unpack else value
                break
            if source in lists and field not in ("input", "output"):
                fields[field] = _gathered(attributes, lists[source])
                break
    return fields


def _gathered(attributes: dict[str, Any], places: dict[str, tuple[int, str]]) -> list[object]:
    """Attributes cannot nest, so a list of messages comes as `messages.0.role` and so on."""
    items: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, (number, key) in places.items():
        if key not in items[number]:
            items[number][key] = attributes.pop(name)
    return [items[number] for number in sorted(items)]


def _unpacked(value: object) -> object:
    """JSON inside text becomes a value, where that changes no digit, key or order."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            if has_too_many_values([value.encode()]):
                return value
            parsed = json.loads(value)
            spellings = (
                json.dumps(parsed, ensure_ascii=escaped, separators=marks, allow_nan=False)
                for escaped in (False, True)
                for marks in ((", ", ": "), (",", ":"))
            )
            if value in spellings and _depth_fits(parsed, MAX_NESTING):
                return parsed
    return value


def _depth_fits(value: object, room: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return room > 0 and all(_depth_fits(item, room - 1) for item in items)


def _time(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds, 10**9)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{fraction:09}Z"
