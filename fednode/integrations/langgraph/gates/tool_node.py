"""The gate around each call of a `ToolNode`.

A `ToolNode` starts again from its top after an interrupt, so a call that has run is answered from
the log, and never runs twice. A `wrap_tool_call` may execute a call by itself, so the call is
admitted before the wrapper is given it.
"""

from __future__ import annotations

import copy
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial, wraps
from itertools import count
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest

from fednode.errors import Erased, FednodeError, NotResumable
from fednode.graph import kinds
from fednode.graph.fields.argument_types import Receiver
from fednode.graph.node import Node, Refused
from fednode.integrations.common import call_values
from fednode.integrations.langgraph.gates.calls import encoded
from fednode.integrations.langgraph.internals import (
    has_ungated_wrapper,
    pinned,
    unsupported,
    with_gated_tools,
)
from fednode.integrations.langgraph.pauses.kept_results import keep, kept
from fednode.integrations.langgraph.recording import masks
from fednode.integrations.langgraph.recording.open_steps import (
    RUNNING,
    CallSite,
    OpenStep,
    status_of,
)
from fednode.integrations.langgraph.recording.receivers import receiver_for, with_receiver
from fednode.integrations.langgraph.recording.values import commanded_fields, result_fields
from fednode.sdk.concurrency import admitting, in_thread
from fednode.sdk.run import keys
from fednode.sdk.run.results.restoring import RESULT_FIELD
from fednode.sdk.run.resume import ALWAYS, NEVER, MayRepeat

_CONTENT = "content"
_ARTIFACT = "artifact"
# In an outcome: the wrapper gave this result, and did not pass the call on as it was.
_BY_WRAPPER = "__by_wrapper__"
# Where the first release kept a result that is more than a message's content.
_PACKED = "checkpoint"


@dataclass(frozen=True)
class _Serving:
    """One of the model's calls. A wrapper may execute it several times."""

    node: CallSite
    stem: str
    # False if a function invokes the `ToolNode`: its next start may make other calls.
    resumes: bool = True
    executions: Iterator[int] = field(default_factory=lambda: count(1))
    # The call as the model made it, if a wrapper has been given that.
    wrapped: _Call | None = None


_SERVING: ContextVar[_Serving] = ContextVar("fednode_tool_call")


def gated_tools(tools: ToolNode, inside: CallSite | None = None) -> ToolNode:
    """`inside` is for one that is no node itself."""
    _learn(tools)
    naming = _name_calls if inside is None else partial(_number_calls, inside)
    return with_gated_tools(
        tools, execute=_execute, aexecute=_aexecute, wrap=_wrap, awrap=_awrap, on_calls=naming
    )


def _learn(tools: ToolNode) -> None:
    for tool in tools.tools_by_name.values():
        masks.learn(tool)


@cache
def gate_inner_wrappers() -> None:
    """The wrapper of a `ToolNode` that a function invokes may also execute a call by itself."""

    def gating(invoke: Any) -> Any:
        @wraps(invoke)
        def call(tools: ToolNode, *args: Any, **kwargs: Any) -> Any:
            # Also in a graph that is not governed, whose history may reach one that is.
            _learn(tools)
            if (site := RUNNING.get()) is not None and has_ungated_wrapper(tools):
                tools = gated_tools(tools, site)
            return invoke(tools, *args, **kwargs)

        return call

    for name in ("invoke", "ainvoke"):
        setattr(ToolNode, name, gating(getattr(ToolNode, name)))


def _number_calls(
    site: CallSite, calls: Sequence[dict[str, Any]]
) -> Iterator[AbstractContextManager[None]]:
    for call in calls:
        stem = site.next_stem(keys.wrapped_calls_of(site.call_stem, call["name"]))
        yield _serving(_Serving(site, stem, resumes=False))


def _name_calls(calls: Sequence[dict[str, Any]]) -> Iterator[AbstractContextManager[None]]:
    """Some models give several calls one id, or none."""
    node = RUNNING.get()
    if not isinstance(node, OpenStep):
        raise unsupported("a tool call has lost the context of its node")
    seen: Counter[str] = Counter()
    for call in calls:
        alike = keys.tool_calls_of(node.task_id, call["name"], call["id"])
        seen[alike] += 1
        yield _serving(_Serving(node, keys.nth(alike, seen[alike])))


@contextmanager
def _serving(serving: _Serving) -> Iterator[None]:
    token = _SERVING.set(serving)
    try:
        yield
    finally:
        _SERVING.reset(token)


def _execute(
    tools: ToolNode, execute: Callable[..., Any], request: ToolCallRequest, *rest: Any
) -> Any:
    call = _call_to_execute(tools, request)
    if call.work is None:
        return call.result
    try:
        with call.work.running():
            result = execute(call.request, *rest)
    except Exception as error:
        return call.stop(error)
    return call.finish(result)


async def _aexecute(
    tools: ToolNode, execute: Callable[..., Awaitable[Any]], request: ToolCallRequest, *rest: Any
) -> Any:
    call = await admitting(partial(_call_to_execute, tools, request))
    if call.work is None:
        return call.result
    try:
        with call.work.running():
            result = await execute(call.request, *rest)
    except Exception as error:
        return await in_thread(partial(call.stop, error), shielded=True)
    return await in_thread(partial(call.finish, result), shielded=True)


def _wrap(
    tools: ToolNode, wrapper: Callable[..., Any], request: ToolCallRequest, handler: Any
) -> Any:
    call = _Call(tools, request, _SERVING.get()).admit(for_wrapper=True)
    if call.is_settled:
        return call.result
    serving = replace(_SERVING.get(), wrapped=call)

    def handle(request: ToolCallRequest) -> Any:
        with _serving(serving):
            return handler(request)

    try:
        with call.wrapping():
            result = wrapper(request, handle)
    except Exception as error:
        return call.stop(error)
    return call.finish(result, by_wrapper=True)


async def _awrap(
    tools: ToolNode, wrapper: Callable[..., Awaitable[Any]], request: ToolCallRequest, handler: Any
) -> Any:
    call = await admitting(partial(_Call(tools, request, _SERVING.get()).admit, for_wrapper=True))
    if call.is_settled:
        return call.result
    serving = replace(_SERVING.get(), wrapped=call)

    async def handle(request: ToolCallRequest) -> Any:
        with _serving(serving):
            return await handler(request)

    try:
        with call.wrapping():
            result = await wrapper(request, handle)
    except Exception as error:
        return await in_thread(partial(call.stop, error), shielded=True)
    return await in_thread(partial(call.finish, result, by_wrapper=True), shielded=True)


def _call_to_execute(tools: ToolNode, request: ToolCallRequest) -> _Call:
    serving = _SERVING.get()
    if (wrapped := serving.wrapped) is not None:
        if wrapped.passes_on(request):
            return wrapped
        if wrapped.work is not None and not wrapped.work.has_ended:
            serving = replace(serving, node=wrapped.work)
    return _Call(tools, request, serving).admit()


class _Call:
    def __init__(self, tools: ToolNode, request: ToolCallRequest, serving: _Serving) -> None:
        self._tools, self._serving, self._node = tools, serving, serving.node
        # A wrapper may change the call in place.
        self._asked = request.override(tool_call=copy.deepcopy(request.tool_call))
        self.request, self._arguments, injected = pinned(tools, self._asked)
        self._receiver = _receiver(request, injected)
        self._name = request.tool_call["name"]
        self._answers = self._node.answers
        self._keys = self._node.scope.settings.state_keys
        # The work to do, or else the result to give in its place.
        self.work: OpenStep | None = None
        self.result: Any = None
        # That result is the wrapper's too, so the wrapper does not run.
        self.is_settled = True
        self._passes = count()
        self._recorded_otherwise = False

    def admit(self, *, for_wrapper: bool = False) -> _Call:
        try:
            self._admit()
        except Refused as refused:
            self.result = self._refused(refused)
        except FednodeError as error:
            self._node.failure = error
            raise
        if self.work is not None:
            given = encoded(self._arguments) if for_wrapper else None
            self.work.admitted_tool = (self._name, given)
        return self

    def wrapping(self) -> AbstractContextManager[None]:
        return nullcontext() if self.work is None else self.work.running()

    def passes_on(self, request: ToolCallRequest) -> bool:
        """True, once, if the wrapper hands on the call that was admitted."""
        asked, given = self._asked, self.request
        parts = ("tool", "state", "runtime")
        is_moved = any(getattr(request, part) is not getattr(asked, part) for part in parts)
        if request.tool_call != asked.tool_call or is_moved:
            given, arguments, injected = pinned(self._tools, request)
            is_same = request.tool_call["name"] == self._name and encoded(arguments) == encoded(
                self._arguments
            )
            if is_moved and self.work is not None:
                is_same = is_same and _receiver(request, injected) == self._receiver
            if not is_same and not self._recorded_otherwise:
                return False
        if self.work is None:
            return next(self._passes) == 0
        if not self.work.take_admission(self._name, partial(encoded, self._arguments)) or next(
            self._passes
        ):
            return False
        # The wrapper may have taken long: the peer may be gone, or the step resolved.
        if self.work.scope.settings.client.get(self.work.step).outcome is not None:
            return False
        self.request, self.work.admitted_tool = given, (self._name, None)
        return True

    def finish(self, result: Any, *, by_wrapper: bool = False) -> Any:
        work = self.work
        if work is None:
            return result
        self._node.waiting += [one for one in work.waiting if one not in self._node.waiting]
        self._node.failure = self._node.failure or work.failure
        if work.has_ended:
            return result
        failed = isinstance(result, ToolMessage) and result.status == "error"
        try:
            if work.waiting:
                work.end("interrupted", {})
                return result
            fields = _result_fields(result, self._keys)
            is_whole = isinstance(result, ToolMessage) and result.artifact is None
            if by_wrapper:
                fields[_BY_WRAPPER] = True
            try:
                if self._serving.resumes and not is_whole:
                    keep(work.scope, self._answers.task, work.step, result)
            finally:
                work.end("failed" if failed else "ok", fields)
        except FednodeError as error:
            self._node.failure = error
            raise
        return result

    def stop(self, error: Exception) -> ToolMessage:
        work = self.work
        if work is not None:
            self._node.failure = self._node.failure or work.failure
        if work is None or work.has_ended:
            pass
        elif isinstance(error, ParentCommand):
            work.end("ok", result_fields(error.args[0], self._keys))
        elif isinstance(error, GraphBubbleUp) or self._answers.waits(error):
            work.pause(error)
        else:
            work.fail(error)
        if not isinstance(error, Refused):
            raise error
        # Its other calls may wait too.
        for refused in work.waiting if work and self._answers.waits(error) else ():
            self._refused(refused)
        return self._refused(error)

    def _admit(self) -> None:
        node, scope = self._node, self._node.inner_scope()
        stem = keys.nth(self._serving.stem, next(self._serving.executions))
        fields = masks.bound_calls(call_values.arguments(self._arguments, typed=scope.binds_types))
        fields = with_receiver(fields, self._receiver)
        attempts = scope.attempts(kinds.TOOL, self._name, fields, node.entry, stem)
        step, admitted, waited = None, [], scope.first_release
        if waited is None:
            step = attempts.first()
        else:
            attempts.masked()
        if step is None:
            # Whatever its arguments were: a default or a wrapper may make them anew each time.
            earlier = attempts.recorded(self._may_repeat)
            admitted = earlier.admitted if self._serving.resumes else []
            if earlier.standing is not None:
                self._answer_from(admitted[-1], earlier.standing)
                self._recorded_otherwise = not attempts.is_same(admitted[-1])
                node.questions.skip(admitted[:-1])
                return
            # The first release gave other keys to a sub-agent's calls, and to a changed call.
            refusal = waited.claim(attempts.client, attempts.is_same) if waited else None
            step = attempts.next(earlier, refusal)
        self.work, self.is_settled = OpenStep(scope, step, stem, self._answers, admitted), False

    def _may_repeat(self, step: Node) -> MayRepeat:
        """A failure that gave the model no message is LangGraph's to retry."""
        if not self._serving.resumes:
            return ALWAYS
        if step.outcome is None or status_of(step) != "failed":
            return NEVER
        failure = self._node.scope.settings.client.get(step.outcome["ref"])
        has_message = _CONTENT in {*failure.fields, *failure.erased}
        return NEVER if has_message else MayRepeat(after=("failed",))

    def _answer_from(self, step: Node, outcome: Node) -> None:
        scope, fields, status = self._node.scope, outcome.fields, status_of(step)
        self._node.inner_scope().note(outcome)
        if outcome.erased:
            raise Erased(f"the result of {step.ref} was erased, so it cannot be resumed")
        self.is_settled = _BY_WRAPPER in fields or outcome.record["resolved"]
        if (result := kept(scope, self._answers.task, step)) is not None:
            self.result = result
        elif isinstance(fields.get(_PACKED), bytes):
            self.result = JsonPlusSerializer().loads_typed(("msgpack", fields[_PACKED]))
        elif outcome.record["resolved"] or fields.keys() - {_BY_WRAPPER} == {_CONTENT}:
            content = fields[_CONTENT] if _CONTENT in fields else json.dumps(fields, default=str)
            self.result = self._message(content, status == "ok")
        else:
            raise NotResumable(f"the result of {step.ref} is not on record in a usable form")

    def _refused(self, refused: Refused) -> ToolMessage:
        if self._answers.waits(refused) and refused not in self._node.waiting:
            self._node.waiting.append(refused)
        return self._message(f"Refused: {refused.for_model}", ok=False)

    def _message(self, content: Any, ok: bool) -> ToolMessage:
        return ToolMessage(
            content,
            name=self._name,
            tool_call_id=self.request.tool_call["id"],
            status="success" if ok else "error",
        )


def _receiver(request: ToolCallRequest, injected: dict[str, Any]) -> Receiver | None:
    return receiver_for(request.tool, getattr(request.runtime, "config", None), injected)


def _result_fields(result: Any, state_keys: Collection[str] | None) -> dict[str, Any]:
    if not isinstance(result, ToolMessage):
        fields = commanded_fields(result, state_keys)
        return {RESULT_FIELD: masks.result(result)} if fields is None else fields
    artifact = {} if result.artifact is None else {_ARTIFACT: masks.result(result.artifact)}
    return {_CONTENT: masks.result(result.content), **artifact}
