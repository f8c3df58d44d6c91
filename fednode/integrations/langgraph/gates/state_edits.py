"""Changes to a graph's state that no node makes: `update_state`, and a `Command` as input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from langgraph.types import Command, Send

from fednode.graph import kinds
from fednode.integrations.langgraph.internals import updates_of
from fednode.integrations.langgraph.recording.notes import CHANNEL, GraphNotes, Sources, TaskNote
from fednode.integrations.langgraph.recording.scope import GraphScope
from fednode.integrations.langgraph.recording.values import result_fields, targets_of
from fednode.sdk.run import keys

EDIT = "update_state"
AS_NODE_FIELD = "__as_node__"
_NO_WRITERS = ("__end__", "__input__", "__copy__")


def record_edit(
    scope: GraphScope, fields: Mapping[str, Any], parents: Sources, as_node: str | None = None
) -> Sources:
    """Admits the edit, or raises `Refused`. It has no outcome: the checkpointer makes it."""
    fields = {**fields, AS_NODE_FIELD: as_node}
    step = scope.attempts(
        kinds.TOOL, EDIT, fields, parents, keys.random_stem(), framework=True
    ).admit()
    scope.note(step)
    return {step.ref: step.envelope.labels}


def parents_of_edit(scope: GraphScope, notes: GraphNotes) -> Sources:
    return notes["ends"] | scope.entry


def unwritten(supersteps: Sequence[Sequence[Sequence[Any]]]) -> list[Sequence[Any]]:
    """Of the updates given to `update_state`, those that LangGraph passes to no node's writers."""
    return [update for updates in supersteps for update in updates if update[1] in _NO_WRITERS]


def record_unwritten(
    scope: GraphScope, updates: Sequence[Sequence[Any]], notes: GraphNotes
) -> None:
    for values, as_node, *_ in updates:
        fields = result_fields(values, scope.settings.state_keys)
        record_edit(scope, fields, parents_of_edit(scope, notes), as_node)


def is_edit(given: Any) -> bool:
    return isinstance(given, Command) and bool(given.update or given.goto)


def admitted_command(scope: GraphScope, command: Command[Any], notes: GraphNotes) -> Command[Any]:
    """The same command, with the note that makes the next tasks follow its step."""
    updates, targets = updates_of(command), targets_of(command)
    fields = result_fields(command, scope.settings.state_keys)
    parents = parents_of_edit(scope, notes)
    note = TaskNote(
        sources=record_edit(scope, fields, parents),
        follows=list(parents),
        lineage="",
        fired=[],
        triggers=[],
        state=[key for key, _ in updates],
        sends=sum(isinstance(target, Send) for target in targets),
        is_step=False,
    )
    return replace(command, update=[*updates, (CHANNEL, note)])
