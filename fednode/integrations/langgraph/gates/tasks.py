"""The gate before each call of a `@task`, in an entrypoint, a node, a tool or another task."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand

from fednode.errors import NotResumable, Ungovernable
from fednode.graph import kinds
from fednode.graph.fields.values import TYPES_FIELD
from fednode.graph.node import Node, Refused
from fednode.integrations.common.call_values import with_history
from fednode.integrations.langgraph.gates.retry_policies import sparing_refusals
from fednode.integrations.langgraph.internals import Task, intercept_tasks
from fednode.integrations.langgraph.pauses.approvals import WAITING_FIELD, Answers
from fednode.integrations.langgraph.pauses.held_answers import restore, wait_for
from fednode.integrations.langgraph.pauses.questions import without_answers
from fednode.integrations.langgraph.recording import masks
from fednode.integrations.langgraph.recording.open_steps import (
    RUNNING,
    OpenStep,
    waited_for,
)
from fednode.integrations.langgraph.recording.receivers import receiver_for, with_receiver
from fednode.integrations.langgraph.recording.scope import SCOPE
from fednode.integrations.langgraph.recording.values import result_fields
from fednode.sdk.concurrency import admitting, in_thread
from fednode.sdk.run.results.restoring import RESULT_FIELD, result_of
from fednode.sdk.run.results.storing import formed
from fednode.sdk.run.resume import FAILURES, MayRepeat

# The futures of the tasks that the running node or task has called.
_CALLED: ContextVar[list[Any] | None] = ContextVar("fednode_langgraph_called", default=None)


def _schedule(
    schedule: Callable[..., Any], function: Any, args: Any, kwargs: Any, **options: Any
) -> Any:
    caller = RUNNING.get()
    if caller is None and SCOPE not in get_config().get("configurable", {}):
        return schedule(function, args, kwargs, **options)
    name = getattr(getattr(function, "func", None), "__name__", type(function).__name__)
    name = getattr(function, "__name__", name)
    if not isinstance(caller, OpenStep):
        raise Ungovernable(
            f"the task {name!r} was called outside any step, as by a router",
            remedy="Call it in a node.",
        )
    if options.get("cache_policy") is not None:
        raise Ungovernable(
            f"the task {name!r} has a cache policy, and a cache hit would skip its gate",
            remedy="Remove the cache policy, or cache inside the task.",
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise Ungovernable(
            f"the task {name!r} is a generator, whose body would run after its step",
            remedy="Return a list, or stream with get_stream_writer().",
        )
    caller.tasks_called += 1
    options["retry_policy"] = sparing_refusals(options.get("retry_policy") or ())
    future = schedule(_Call(caller, name, function, kwargs).gated(), args, kwargs, **options)
    if (called := _CALLED.get()) is not None:
        called.append(future)
    return future


class _Call:
    """One call of a task, in all the attempts that its retry policy makes."""

    def __init__(
        self, caller: OpenStep, name: str, function: Any, given: Mapping[str, Any]
    ) -> None:
        self._caller = caller
        self._name = name
        self._function = function
        self._given = set(given)
        # What had ended when it was called. A task that runs beside it is not its parent.
        self._parents = caller.ends.now()
        # The caller hears of the step only when it ends, for the same reason.
        self._scope = replace(caller.inner_scope(), reached=lambda _node: None)
        # An attempt whose body has not returned. Only a timeout starts another meanwhile.
        self._running: Node | None = None

    def gated(self) -> Callable[..., Any]:
        """It has the function's name and signature, by which LangGraph names it and injects."""
        function = self._function

        def run(*args: Any, **kwargs: Any) -> Any:
            work = self._admit(Task(get_config()), args, kwargs)
            if not isinstance(work, OpenStep):
                return work
            try:
                with work.running():
                    result = _asking_once(partial(function, *args, **kwargs))
            except Exception as error:
                self._stop(work, error)
                raise
            self._finish(work, _outputs(work, result))
            return result

        async def arun(*args: Any, **kwargs: Any) -> Any:
            work = await admitting(partial(self._admit, Task(get_config()), args, kwargs))
            if not isinstance(work, OpenStep):
                return work
            try:
                with work.running():
                    result = await _aasking_once(partial(function, *args, **kwargs))
            except Exception as error:
                await in_thread(partial(self._stop, work, error), shielded=True)
                raise
            fields = _outputs(work, result)
            await in_thread(partial(self._finish, work, fields), shielded=True)
            return result

        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        gated = wraps(function)(arun if is_async else run)
        gated.__name__ = self._name
        return gated

    def _admit(self, task: Task, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """The work to do, or else the result that is on record."""
        fields = masks.bound_calls(
            with_history(self._arguments(args, kwargs), typed=self._scope.binds_types)
        )
        config = {"configurable": task.configurable}
        fields = with_receiver(fields, receiver_for(self._function, config))
        parents, labels = self._caller.feed_after(self._parents)
        parents = parents or self._caller.entry
        attempts = self._scope.attempts(
            kinds.TOOL, self._name, fields, parents, task.id, framework=True, labels=labels
        )
        answers, admitted = Answers(task, attempts.client), []
        answers.hold(self._caller.answers.held)
        try:
            if (step := attempts.first()) is None:
                earlier = attempts.recorded(self._may_repeat)
                admitted, last = earlier.admitted, earlier.attempts[-1]
                if earlier.standing is not None:
                    return self._result_on_record(admitted[-1], earlier.standing)
                if task.has_given_up(last.ref):
                    raise answers.give_up(attempts.refused(last))
                answers.take(waited_for(self._scope.settings.client, last))
                restore(self._scope, answers)
                step = attempts.next(earlier)
        except Refused as refused:
            if answers.waits(refused):
                raise wait_for(self._scope, answers, [refused]) from None
            had_asked = refused.refusal.record["approvable"]
            if had_asked and not task.has_given_up(refused.refusal.ref):
                task.give_up(refused.refusal.ref)
            raise
        self._running = step
        return OpenStep(self._scope, step, task.id, answers, admitted)

    def _arguments(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """By name and with defaults, without what LangGraph injects."""
        signature = inspect.signature(self._function)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                # A keyword must not hide the positional argument of the same name.
                named |= {name: value} if value.keys() & {*named, name} else value
            elif (name in self._given or name not in kwargs) and not _is_config(value):
                named[name] = value
        return named

    def _may_repeat(self, step: Node) -> MayRepeat:
        """A task that failed or timed out is LangGraph's to retry."""
        return MayRepeat(if_unended=step == self._running, after=FAILURES)

    def _result_on_record(self, step: Node, outcome: Node) -> Any:
        """LangGraph saves a result only after the task, so a crash can lose it."""
        if not (RESULT_FIELD in outcome.fields or outcome.erased or outcome.record["resolved"]):
            raise NotResumable(f"{step.ref} ended with a command to a graph, and has no result")
        self._report(step, outcome)
        return result_of(without_answers(outcome), self._function)

    def _finish(self, work: OpenStep, fields: Mapping[str, Any]) -> None:
        self._running = None
        if work.failure is not None:
            self._stop(work, work.failure)
            raise work.failure
        if work.waiting:
            self._wait(work, work.waiting)
        self._report(work.step, work.end("ok", fields))

    def _stop(self, work: OpenStep, error: Exception) -> None:
        self._running = None
        if isinstance(error, ParentCommand):
            self._finish(work, result_fields(error.args[0], self._scope.settings.state_keys))
        elif isinstance(error, GraphBubbleUp):
            work.pause(error)
        elif isinstance(error, Refused) and work.answers.waits(error):
            self._wait(work, list(dict.fromkeys([*work.waiting, error])))
        else:
            self._report(work.step, work.fail(error) or work.step)

    def _wait(self, work: OpenStep, waiting: list[Refused]) -> None:
        work.end("interrupted", {WAITING_FIELD: [one.refusal.ref for one in waiting]})
        raise wait_for(self._scope, work.answers, waiting) from None

    def _report(self, step: Node, end: Node) -> None:
        scope = self._caller.inner_scope()
        with self._caller.ends.lock:
            scope.note(step)
            scope.note(end)


def _outputs(work: OpenStep, result: Any) -> dict[str, Any]:
    """With its types, so that the log can give the result back."""
    form, shape = (result, None) if isinstance(result, bytes) else formed(result)
    if masks.hides_part_of(result):
        # The log must not give back a call that has a mask for its secret.
        form, shape = masks.as_text(result), None
    # The types also say that the result is this one field, where answers are recorded beside it.
    if shape or work.questions.answered():
        return {RESULT_FIELD: form, TYPES_FIELD: {"shape": shape}}
    return {RESULT_FIELD: form}


def _is_config(value: Any) -> bool:
    """A config that the caller hands on by itself."""
    inner = value.get("configurable") if isinstance(value, dict) else None
    return isinstance(inner, dict) and SCOPE in inner


class AskingOnce(Runnable[Any, Any]):
    """A node whose interrupt holds those of all its tasks. LangGraph would show only the first."""

    def __init__(self, bound: Runnable[Any, Any]) -> None:
        self._bound = bound

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _asking_once(partial(self._bound.invoke, input, config, **kwargs))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await _aasking_once(partial(self._bound.ainvoke, input, config, **kwargs))


def _asking_once(body: Callable[[], Any]) -> Any:
    with _noting_calls() as called:
        try:
            return body()
        except GraphInterrupt as interrupt:
            concurrent.futures.wait([one for one in called if not asyncio.isfuture(one)])
            _add_interrupts(interrupt, called)
            raise


async def _aasking_once(body: Callable[[], Any]) -> Any:
    with _noting_calls() as called:
        try:
            return await body()
        except GraphInterrupt as interrupt:
            if running := [asyncio.wrap_future(one) for one in called if not one.done()]:
                await asyncio.wait(running)
            _add_interrupts(interrupt, called)
            raise


@contextmanager
def _noting_calls() -> Iterator[list[Any]]:
    called: list[Any] = []
    token = _CALLED.set(called)
    try:
        yield called
    finally:
        _CALLED.reset(token)


def _add_interrupts(interrupt: GraphInterrupt, called: list[Any]) -> None:
    errors = [one.exception() for one in called if one.done() and not one.cancelled()]
    if others := [error for error in errors if isinstance(error, GraphInterrupt)]:
        asked = {one.id: one for error in (*others, interrupt) for one in error.args[0]}
        interrupt.args = (tuple(asked.values()),)


# Every task in the process meets the gate, which acts only in a governed graph.
intercept_tasks(_schedule)
