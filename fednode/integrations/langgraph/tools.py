"""The gate around each call of a `ToolNode`.

A `ToolNode` starts again from its top after an interrupt, so a call that has run is answered from
the log, and never runs twice.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest

from fednode.errors import Erased, FednodeError, NotResumable
from fednode.graph import kinds
from fednode.graph.node import Node, Refused
from fednode.integrations.langgraph.internals import pinned, unsupported, with_gated_tools
from fednode.integrations.langgraph.values import result_fields
from fednode.integrations.langgraph.work import RUNNING, Work, status_of
from fednode.integrations.plain import plain
from fednode.sdk.awaiting import in_thread
from fednode.sdk.resuming import in_doubt

_CONTENT = "content"
# A result that is more than a message's content, in the form that a checkpoint gives it.
_PACKED = "checkpoint"
_SERIALIZER = JsonPlusSerializer()


# The model's call that is being served: its name in the task, and a count of its executions.
_SERVING: ContextVar[tuple[str, Iterator[int]]] = ContextVar("fednode_tool_call")


def gated_tools(tools: ToolNode) -> ToolNode:
    return with_gated_tools(tools, _execute, _aexecute, _name_calls)


def _name_calls(calls: Sequence[dict[str, Any]]) -> Iterator[AbstractContextManager[None]]:
    """Some models give several calls one id, or none."""
    seen: Counter[str] = Counter()
    for call in calls:
        name = f"{call['name']}:{call['id']!r}"
        seen[name] += 1
        yield _serving(f"{name}:{seen[name]}")


@contextmanager
def _serving(name: str) -> Iterator[None]:
    token = _SERVING.set((name, count(1)))
    try:
        yield
    finally:
        _SERVING.reset(token)


def _execute(
    tools: ToolNode, execute: Callable[..., Any], request: ToolCallRequest, *rest: Any
) -> Any:
    call = _Call(tools, request)
    work = call.admit()
    if not isinstance(work, Work):
        return work
    try:
        with work.running():
            result = execute(call.request, *rest)
    except Exception as error:
        return call.stop(work, error)
    return call.finish(work, result)


async def _aexecute(
    tools: ToolNode, execute: Callable[..., Awaitable[Any]], request: ToolCallRequest, *rest: Any
) -> Any:
    call = _Call(tools, request)
    work = await in_thread(call.admit)
    if not isinstance(work, Work):
        return work
    try:
        with work.running():
            result = await execute(call.request, *rest)
    except Exception as error:
        return await in_thread(partial(call.stop, work, error), shielded=True)
    return await in_thread(partial(call.finish, work, result), shielded=True)


class _Call:
    def __init__(self, tools: ToolNode, request: ToolCallRequest) -> None:
        node, serving = RUNNING.get(), _SERVING.get(None)
        if node is None or serving is None:
            raise unsupported("a tool call has lost the context of its node")
        self._node = node
        self.request, self._arguments = pinned(tools, request)
        self._name = request.tool_call["name"]
        self._answers = node.answers
        # A `wrap_tool_call` may execute one call several times.
        self._stem = f"{node.task_id}>{serving[0]}:{next(serving[1])}"

    def admit(self) -> Any:
        """The work to do, or else the result to give in its place."""
        try:
            return self._admit()
        except Refused as refused:
            return self._refused(refused)
        except FednodeError as error:
            self._node.failure = error
            raise

    def finish(self, work: Work, result: Any) -> Any:
        failed = isinstance(result, ToolMessage) and result.status == "error"
        try:
            if work.waiting:
                self._node.waiting += work.waiting
                work.end("interrupted", {})
            else:
                work.end("failed" if failed else "ok", _result_fields(result))
        except FednodeError as error:
            self._node.failure = error
            raise
        self._node.failure = self._node.failure or work.failure
        return result

    def stop(self, work: Work, error: Exception) -> ToolMessage:
        if isinstance(error, ParentCommand):
            work.end("ok", result_fields(error.args[0], None))
        elif isinstance(error, GraphBubbleUp) or self._answers.waits(error):
            work.end("interrupted", {})
        else:
            work.fail(error)
        if isinstance(error, Refused):
            return self._refused(error)
        raise error

    def _admit(self) -> Any:
        node, scope = self._node, self._node.inner_scope()
        fields = {name: plain(value) for name, value in self._arguments.items()}
        attempts = scope.attempts(kinds.TOOL, self._name, fields, node.entry, self._stem)
        step, admitted = attempts.first(), []
        if step is None:
            earlier = attempts.recorded()
            # Whatever its arguments were: a default or a wrapper may make them anew each time.
            admitted = [one for one in earlier if one.kind != kinds.REFUSAL]
            if admitted and (result := self._recorded_result(admitted[-1])) is not None:
                return result
            step = attempts.next(earlier)
        work = Work(scope, step, self._stem, self._answers, admitted)
        work.admitted_tool = self._name
        return work

    def _recorded_result(self, step: Node) -> Any:
        if step.outcome is None:
            raise in_doubt(step)
        outcome = self._node.scope.settings.client.get(step.outcome["ref"])
        fields, status = outcome.fields, status_of(step)
        if status in ("retry", "interrupted") or (
            status == "failed" and not {_CONTENT} & {*fields, *outcome.erased}
        ):
            return None
        self._node.ends.add(outcome)
        if outcome.erased:
            raise Erased(f"the result of {step.ref} was erased, so it cannot be resumed")
        if _PACKED in fields:
            return _SERIALIZER.loads_typed(("msgpack", fields[_PACKED]))
        if _CONTENT not in fields and not outcome.record["resolved"]:
            raise NotResumable(f"the result of {step.ref} is not on record in a usable form")
        return self._message(fields.get(_CONTENT, json.dumps(plain(fields))), status == "ok")

    def _refused(self, refused: Refused) -> ToolMessage:
        if self._answers.waits(refused):
            self._node.waiting.append(refused)
        return self._message(f"Refused: {refused.reason}", ok=False)

    def _message(self, content: Any, ok: bool) -> ToolMessage:
        return ToolMessage(
            content,
            name=self._name,
            tool_call_id=self.request.tool_call["id"],
            status="success" if ok else "error",
        )


def _result_fields(result: Any) -> dict[str, Any]:
    is_message = isinstance(result, ToolMessage)
    fields = {_CONTENT: plain(result.content)} if is_message else result_fields(result, None)
    if not is_message or result.artifact is not None:
        with suppress(TypeError):
            fields[_PACKED] = _SERIALIZER.dumps_typed(result)[1]
    return fields
