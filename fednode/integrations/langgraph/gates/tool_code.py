"""The ways into a tool's own code: through its `run`, or past it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from typing import Any
from uuid import UUID, uuid4

from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool
from langchain_core.tools.base import _get_runnable_config_param

from fednode.graph.fields.argument_types import Receiver
from fednode.integrations.langgraph.gates.calls import GATE, IN_RUN, InRun
from fednode.integrations.langgraph.gates.threads import may_be_for_node
from fednode.integrations.langgraph.internals import own, validated
from fednode.integrations.langgraph.recording import masks
from fednode.integrations.langgraph.recording.open_steps import RUNNING
from fednode.integrations.langgraph.recording.receivers import receiver_for
from fednode.integrations.langgraph.recording.tool_arguments import as_text, masked
from fednode.sdk.concurrency import admitting, in_thread

# The attributes that hold a tool's code.
_CODE = frozenset({"func", "_run", "coroutine", "_arun"})


@cache
def follow_runs() -> None:
    run: Any = BaseTool.run
    arun: Any = BaseTool.arun

    @wraps(run)
    def run_inside(tool: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        with _running(tool, tool_input, kwargs) as ready:
            return run(ready, tool_input, *args, **kwargs)

    @wraps(arun)
    async def arun_inside(tool: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        with _running(tool, tool_input, kwargs) as ready:
            return await arun(ready, tool_input, *args, **kwargs)

    def attribute(tool: BaseTool, name: str) -> Any:
        """Middleware or a node may hold any tool, and call its code with no `run`."""
        code = object.__getattribute__(tool, name)
        if name in _CODE and callable(code) and may_be_for_node() and not _has_met_gate(tool):
            is_async = name in ("coroutine", "_arun") or inspect.iscoroutinefunction(code)
            return (_agated if is_async else _gated)(tool, code)
        return code

    BaseTool.__getattribute__ = attribute  # type: ignore[method-assign, assignment]
    BaseTool.run = run_inside  # type: ignore[method-assign, assignment]
    BaseTool.arun = arun_inside  # type: ignore[method-assign, assignment]


@contextmanager
def _running(tool: BaseTool, given: Any, options: dict[str, Any]) -> Iterator[BaseTool]:
    """In a node, the arguments are validated once, so the tool gets those that are judged."""
    site, arguments, call_id = RUNNING.get(), None, options.get("tool_call_id")
    receiver = partial(_receiver, tool, given, options.get("config"), call_id)
    if site is not None:
        tool, shown = validated(tool, given, call_id)
        if shown is None:
            shown = masked(tool, given) if isinstance(given, dict) else as_text(tool, given)
            shown = masks.bound(tool.name, shown)
        arguments = tool._filter_injected_args(shown)
    with _in_run(tool, arguments, receiver):
        yield tool


@contextmanager
def _in_run(
    tool: BaseTool,
    arguments: dict[str, Any] | None = None,
    receiver: Callable[[], Receiver | None] = lambda: None,
) -> Iterator[None]:
    token = IN_RUN.set(InRun(tool.name, RUNNING.get(), arguments, receiver))
    try:
        yield
    finally:
        IN_RUN.reset(token)


def _gated(tool: BaseTool, code: Callable[..., Any]) -> Any:
    @wraps(code)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _has_met_gate(tool):
            return code(*args, **kwargs)
        run_id = uuid4()
        _start(run_id, tool, code, args, kwargs)
        try:
            with _in_run(tool):
                result = code(*args, **kwargs)
        except BaseException as error:
            GATE.on_tool_error(error, run_id=run_id)
            raise
        GATE.on_tool_end(result, run_id=run_id)
        return result

    return call


def _agated(tool: BaseTool, code: Callable[..., Any]) -> Any:
    @wraps(code)
    async def call(*args: Any, **kwargs: Any) -> Any:
        if _has_met_gate(tool):
            return await code(*args, **kwargs)
        run_id = uuid4()
        await admitting(partial(_start, run_id, tool, code, args, kwargs))
        try:
            with _in_run(tool):
                result = await code(*args, **kwargs)
        except BaseException as error:
            await in_thread(partial(GATE.on_tool_error, error, run_id=run_id), shielded=True)
            raise
        await in_thread(partial(GATE.on_tool_end, result, run_id=run_id), shielded=True)
        return result

    return call


def _start(run_id: UUID, tool: BaseTool, code: Any, args: Any, kwargs: dict[str, Any]) -> None:
    given = kwargs
    with suppress(TypeError, ValueError):
        given = {**inspect.signature(code).bind_partial(*args).arguments, **kwargs}
    config = given.get(_get_runnable_config_param(code) or "config")
    receiver = partial(_receiver, tool, given, config if isinstance(config, dict) else None, None)
    GATE.start_tool(run_id, tool.name, _named(tool, code, args, kwargs), receiver)


def _receiver(tool: BaseTool, given: Any, config: Any, call_id: str | None) -> Receiver | None:
    named = given if isinstance(given, dict) else {}
    hidden = named.keys() - tool._filter_injected_args(named).keys()
    # A node may make up another id for the call at each start.
    injected = {name: named[name] for name in hidden if not call_id or named[name] is not call_id}
    return receiver_for(tool, ensure_config() if config is None else config, injected)


def _has_met_gate(tool: BaseTool) -> bool:
    run = IN_RUN.get()
    return run is not None and run.name == tool.name and run.site is RUNNING.get()


def _named(tool: Any, code: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments as the tool's own function gets them, without the injected ones."""
    run, arun = own(tool, "_run"), own(tool, "_arun")
    if code in (run, arun):
        # These may only pass on what they are given.
        inner = own(tool, "coroutine") if code == arun else None
        if inner := inner or own(tool, "func"):
            kwargs = {name: value for name, value in kwargs.items() if name != "config"}
        code = inner or (run if type(tool)._arun is BaseTool._arun else code)
    signature = inspect.signature(code)
    bound = signature.bind_partial(*args, **tool._filter_injected_args(kwargs))
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named |= value
        elif kind is not inspect.Parameter.VAR_POSITIONAL or value:
            named[name] = value
    named.pop(_get_runnable_config_param(code) or "", None)
    return masked(tool, tool._filter_injected_args(named))
