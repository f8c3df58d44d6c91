"""What one mapped span says of tool calls, in a form that is cheap to compare.

The digests stay in memory. Stored, one would confirm a guess at an erased value.
"""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.fields.values import decode_value
from fednode.v1 import api_pb2 as api

CALL, RESULT = "tool_call", "tool_call_response"
_EPOCH = datetime.fromtimestamp(0, UTC)


class CallMention(NamedTuple):
    """Each part is empty where the trace does not give it."""

    id: str
    name: str
    arguments: bytes


class ResultMention(NamedTuple):
    call: CallMention
    # The call's place among those that the prompt repeats, if it is certain.
    repeated: int | None
    response: bytes


@dataclass(eq=False)
class SpanMentions:
    id: str
    parent: str
    pair: Sequence[api.Proposal]
    # In microseconds. None if the field was erased.
    start: int | None
    end: int | None
    # Of a tool.
    own: CallMention | None = None
    output: bytes = b""
    # Of a prompt.
    asked: list[CallMention] = field(default_factory=list)
    repeated: list[CallMention] = field(default_factory=list)
    results: list[ResultMention] = field(default_factory=list)


def mentions_in(id: str, parent: str, pair: Sequence[api.Proposal]) -> SpanMentions:
    step, outcome = pair
    span = SpanMentions(id, parent, pair, _time(step, "started"), _time(outcome, "ended"))
    if step.kind != kinds.PROMPT:
        span.own = CallMention(
            _text(_value(step, "call_id")), step.name, _digest(_value(step, "input"))
        )
        span.output = _digest(_value(outcome, "output"))
        return span
    span.asked = [_call(part) for part in parts_of(outcome, CALL)]
    # The places of the latest turn's calls. Each turn may use the same ids again.
    turn: dict[tuple[str, str], list[int]] = defaultdict(list)
    was_answered = False
    for part in parts_of(step, CALL, RESULT):
        call = _call(part)
        if part["type"] == CALL:
            if was_answered:
                turn.clear()
            for key in {(call.id, call.name), (call.id, "")}:
                turn[key].append(len(span.repeated))
            span.repeated.append(call)
        else:
            places = turn.get((call.id, call.name)) or turn.get(("", call.name), [])
            place = places[0] if len(places) == 1 else None
            if place is not None:
                call = span.repeated[place]._replace(id=call.id)
            span.results.append(ResultMention(call, place, _digest(part.get("response"))))
        was_answered = part["type"] == RESULT
    return span


def parts_of(proposal: api.Proposal, *types: str) -> Iterator[dict[str, Any]]:
    for message in _objects(_value(proposal, "messages")):
        yield from (part for part in _objects(message.get("parts")) if part.get("type") in types)


def _objects(value: object) -> list[dict[str, Any]]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []


def _call(part: dict[str, Any]) -> CallMention:
    return CallMention(
        _text(part.get("id")), _text(part.get("name")), _digest(part.get("arguments"))
    )


def _value(proposal: api.Proposal, name: str) -> object:
    for one in proposal.fields:
        if one.name == name and not one.commitment:
            with suppress(FednodeError):
                return decode_value(one)
    return None


def _text(value: object) -> str:
    return str(value) if isinstance(value, str | int) else ""


def _digest(value: object) -> bytes:
    """The same for JSON as a value and as text, however that is spaced or ordered."""
    if value is None:
        return b""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    try:
        text = json.dumps(value, sort_keys=True, default=repr)
    except RecursionError:
        return b""
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _time(proposal: api.Proposal, name: str) -> int | None:
    if isinstance(span := _value(proposal, "span"), dict):
        with suppress(TypeError, ValueError):
            return (datetime.fromisoformat(span.get(name, "")) - _EPOCH) // timedelta(
                microseconds=1
            )
    return None
