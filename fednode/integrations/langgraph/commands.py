"""What a result with a `Command` in it writes, by key, so that `state_keys` holds for it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from langgraph.types import Command

from fednode.integrations.langgraph.internals import updates_of
from fednode.integrations.langgraph.values import ROUTE_FIELD, targets_of, written_fields


def commanded_fields(result: Any, keys: Collection[str] | None) -> dict[str, Any] | None:
    """For a `Command`, or a list that has one. None for any other result."""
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
