"""Changes to a graph's state that no node makes: `update_state`, and a `Command` as input."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langgraph.types import Command, Send

from fednode.graph import kinds
from fednode.integrations.langgraph.internals import updates_of
from fednode.integrations.langgraph.notes import CHANNEL, Note, Sources
from fednode.integrations.langgraph.scope import Scope
from fednode.integrations.langgraph.values import result_fields, targets_of

EDIT = "update_state"
AS_NODE_FIELD = "__as_node__"


def record_edit(
    scope: Scope, fields: Mapping[str, Any], parents: Sources, as_node: str | None = None
) -> Sources:
    """Admits the edit, or raises `Refused`. It has no outcome: the checkpointer makes it."""
    fields = {**fields, AS_NODE_FIELD: as_node}
    step = scope.attempts(kinds.TOOL, EDIT, fields, parents, uuid.uuid4().hex).admit()
    scope.reached(step)
    return {step.ref: step.envelope.labels}


def is_edit(given: Any) -> bool:
    return isinstance(given, Command) and bool(given.update or given.goto)


def admitted_command(scope: Scope, command: Command[Any]) -> Command[Any]:
    """The same command, with the note that makes the next tasks follow its step."""
    updates, targets = updates_of(command), targets_of(command)
    fields = result_fields(command, scope.settings.state_keys)
    note = Note(
        sources=record_edit(scope, fields, scope.entry),
        follows=[],
        fired=[],
        triggers=[],
        state=[key for key, _ in updates],
        sends=sum(isinstance(target, Send) for target in targets),
        is_step=False,
    )
    return replace(command, update=[*updates, (CHANNEL, note)])
