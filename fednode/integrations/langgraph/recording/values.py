"""A node's input and result as fields."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from langgraph.types import Command, Send
from pydantic import BaseModel

from fednode.errors import UnencodableField
from fednode.integrations.common import call_values
from fednode.integrations.langgraph.internals import updates_of
from fednode.integrations.langgraph.recording import masks
from fednode.sdk.run.results.restoring import RESULT_FIELD

ROUTE_FIELD = "__goto__"


def state_fields(state: Any, keys: Collection[str] | None, whole: str) -> dict[str, Any]:
    """A node's input, which its approval binds. Its classes are the checkpoint's to choose."""
    try:
        return dict(masks.masked(call_values.with_history(_by_key(state, keys, whole))))
    except UnencodableField as error:
        raise UnencodableField(str(error), remedy="Leave that key out of `state_keys`.") from None


def _results(state: Any, keys: Collection[str] | None) -> dict[str, Any]:
    """A subgraph, or a node with no reducer, writes the whole history."""
    written = _by_key(state, keys, RESULT_FIELD)
    return {key: masks.result(one, call_values.history_result) for key, one in written.items()}


def _by_key(state: Any, keys: Collection[str] | None, whole: str) -> dict[str, Any]:
    """A field for each key. A value that has no keys is the one field `whole`."""
    items: Iterable[tuple[Any, Any]]
    if isinstance(state, Mapping):
        items = state.items()
    elif isinstance(state, BaseModel):
        items = state
    elif is_dataclass(state):
        items = ((field.name, getattr(state, field.name)) for field in fields(state))
    else:
        items = [] if state is None else [(whole, state)]
    return {str(key): value for key, value in items if keys is None or key in keys}


def result_fields(result: Any, keys: Collection[str] | None) -> dict[str, Any]:
    if not isinstance(result, Command):
        return _results(result, keys)
    recorded = written_fields(updates_of(result), keys)
    if targets := targets_of(result):
        recorded[ROUTE_FIELD] = [getattr(target, "node", target) for target in targets]
    return recorded


def written_fields(
    writes: Iterable[tuple[str, Any]], keys: Collection[str] | None
) -> dict[str, Any]:
    """A key that is written more than once has the list of its values."""
    written: dict[str, list[Any]] = {}
    for key, value in writes:
        written.setdefault(key, []).append(value)
    merged = {key: each[0] if len(each) == 1 else each for key, each in written.items()}
    return _results(merged, keys)


def targets_of(command: Command[Any]) -> list[str | Send]:
    return [command.goto] if isinstance(command.goto, str | Send) else list(command.goto)


def commanded_fields(result: Any, keys: Collection[str] | None) -> dict[str, Any] | None:
    """What a `Command`, or a list with one, writes: by key, so that `state_keys` applies.

    None for any other result.
    """
    parts = result if isinstance(result, list | tuple) else [result]
    commands = [part for part in parts if isinstance(part, Command)]
    if not commands:
        return None
    fields = written_fields([write for part in parts for write in _writes(part)], keys)
    if targets := [target for command in commands for target in targets_of(command)]:
        fields[ROUTE_FIELD] = [getattr(target, "node", target) for target in targets]
    return fields


def _writes(part: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(part, Command):
        return updates_of(part)
    return part.items() if isinstance(part, Mapping) else [("messages", part)]
