"""Any producer's messages in the shape of the GenAI conventions. No key is dropped."""

from __future__ import annotations

from functools import cache
from typing import Any

from fednode.integrations.otlp.attributes import Unpack, holds
from fednode.integrations.otlp.conventions import PartRule, conventions

_CONTENT = ("parts", "content", "contents", "message")
_PACKED = {"tool_call": "arguments", "tool_call_response": "response"}


def messages_of(given: object, speaker: str, unpack: Unpack) -> list[dict[str, Any]]:
    """`speaker` is the role of a message that names none."""
    value = unpack(given)
    items = value if isinstance(value, list) else [value]
    if not all(map(_is_message, items)):
        # Text that only looks like JSON stays as it was written.
        items = [{"content": given}]
    return [_message(item, speaker, unpack) for item in items]


@cache
def elided_texts() -> tuple[str, ...]:
    return tuple(text for one in conventions() for text in one.elided)


@cache
def _speakers() -> dict[str, str]:
    return {theirs: ours for one in conventions() for theirs, ours in one.speakers.items()}


@cache
def _part_rules() -> list[PartRule]:
    return [rule for one in conventions() for rule in one.part]


def _is_message(item: object) -> bool:
    keys = ("role", "tool_calls", "finish_reason", *_CONTENT)
    return isinstance(item, dict) and any(key in item for key in keys)


def _message(given: dict[str, Any], speaker: str, unpack: Unpack) -> dict[str, Any]:
    rest = dict(given)
    for key in ("message", "content"):
        # A choice holds its message. An event's name says less of the role than that does.
        inner = rest.get(key)
        is_inner = _is_message(inner) and (key == "message" or "parts" in rest[key])
        if is_inner and (rest.keys() & rest[key].keys()) <= {key, "role"}:
            inner = rest.pop(key)
            rest |= inner
    role = rest.pop("role", None) or speaker
    role = _speakers().get(role.lower(), role) if isinstance(role, str) else role
    parts: list[Any] = []
    for key in _CONTENT:
        if (content := rest.pop(key, None)) is None or content in elided_texts():
            continue
        listed = content if isinstance(content, list) else [content]
        made = [_part(one, unpack) for one in listed if one != ""]
        # Anthropic's results come as the user's.
        is_result = role == "tool" or rest.get("tool_call_id")
        if is_result and key != "parts" and not any(map(_is_about_a_call, made)):
            call = rest.pop("tool_call_id" if "tool_call_id" in rest else "id", None)
            made = [{"type": "tool_call_response", "id": call, "response": unpack(content)}]
        parts += made
    if isinstance(calls := unpack(rest.get("tool_calls")), list):
        del rest["tool_calls"]
        parts += [_call(call, unpack) for call in calls]
    if isinstance(rest.get("function_call"), dict):
        parts.append(_call(rest.pop("function_call"), unpack))
    return {"role": role, "parts": parts} | rest


def _is_about_a_call(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in tuple(_PACKED)


def _call(call: object, unpack: Unpack) -> object:
    if not isinstance(call, dict) or _is_about_a_call(part := _part(call, unpack)):
        return _part(call, unpack)
    return _part(part | {"type": "tool_call"}, unpack)


def _part(given: Any, unpack: Unpack) -> Any:
    if isinstance(given, str):
        return {"type": "text", "content": given}
    if not isinstance(given, dict):
        return given
    part = given
    if rule := next((one for one in _part_rules() if holds(one.when, given.get)), None):
        # Some producers write every kind of part, and leave all but one null.
        pairs = [pair for pair in given.items() if pair[1] is not None and pair[0] != "type"]
        if isinstance(inner := given.get(rule.lift), dict):
            pairs = [pair for pair in pairs if pair[0] != rule.lift] + list(inner.items())
        renamed = {rule.rename.get(key, key): value for key, value in pairs}
        if len(renamed) == len(pairs) and "type" not in renamed:
            part = {"type": rule.type} | renamed
    if _is_about_a_call(part):
        key = _PACKED[part["type"]]
        return {"type": part["type"], "id": None} | part | {key: unpack(part.get(key))}
    return part
