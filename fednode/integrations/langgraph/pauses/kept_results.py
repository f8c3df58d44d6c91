"""A tool's whole result, kept until its `ToolNode` ends, so that the tool need not run again.

It is kept by the graph's checkpointer and not in the log, since it may hold any key of the state.
"""

from __future__ import annotations

import uuid
from contextlib import suppress
from typing import Any

from fednode.graph.node import Node
from fednode.integrations.langgraph.internals import Task
from fednode.integrations.langgraph.recording.scope import GraphScope
from fednode.sdk.concurrency import on_callers_loop

_CHANNEL = "__fednode_result"


def keep(scope: GraphScope, task: Task, step: Node, result: Any) -> None:
    if task.checkpoint[0] is None:
        # Only a retry policy can ask for it.
        scope.results[step.ref] = result
    else:
        # LangGraph passes over the writes of a task that it does not know.
        with suppress(TypeError):
            save_writes(task, _owner(step), [(_CHANNEL, result)])


def kept(scope: GraphScope, task: Task, step: Node) -> Any:
    if task.checkpoint[0] is None:
        return scope.results.get(step.ref)
    return next((value for owner, _, value in saved_writes(task) if owner == _owner(step)), None)


def saved_writes(task: Task) -> list[tuple[str, str, Any]]:
    """Those of every task that starts from the same checkpoint."""
    saver, where = task.checkpoint
    saved = None if saver is None else _call(saver.get_tuple, saver.aget_tuple, where)
    return list((saved and saved.pending_writes) or ())


def save_writes(task: Task, owner: str, writes: list[tuple[str, Any]]) -> None:
    saver, where = task.checkpoint
    if saver is not None:
        _call(saver.put_writes, saver.aput_writes, where, writes, owner)


def _call(blocking: Any, awaitable: Any, *arguments: Any) -> Any:
    """A checkpointer may have only the async form. The gate then runs in a worker of its loop."""
    try:
        return blocking(*arguments)
    except NotImplementedError:
        return on_callers_loop(awaitable(*arguments))


def _owner(step: Node) -> str:
    return str(uuid.UUID(bytes=step.header.ref.id[:16]))
