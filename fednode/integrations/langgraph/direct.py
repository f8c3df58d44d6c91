"""The ways into a tool's own code: through its `run`, or past it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any
from uuid import uuid4

from langchain_core.tools import BaseTool
from langchain_core.tools.base import _get_runnable_config_param

from fednode.integrations.langgraph import masks
from fednode.integrations.langgraph.arguments import as_text, masked
from fednode.integrations.langgraph.calls import GATE, IN_RUN, InRun
from fednode.integrations.langgraph.internals import validated
from fednode.integrations.langgraph.work import RUNNING
from fednode.sdk.awaiting import in_thread


@cache
def follow_runs() -> None:
    run: Any = BaseTool.run
    arun: Any = BaseTool.arun

    @wraps(run)
    def run_inside(tool: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        with _running(tool, tool_input, kwargs.get("tool_call_id")) as ready:
            return run(ready, tool_input, *args, **kwargs)

    @wraps(arun)
    async def arun_inside(tool: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        with _running(tool, tool_input, kwargs.get("tool_call_id")) as ready:
            return await arun(ready, tool_input, *args, **kwargs)

    BaseTool.run = run_inside  # type: ignore[method-assign, assignment]
    BaseTool.arun = arun_inside  # type: ignore[method-assign, assignment]


@contextmanager
def _running(tool: BaseTool, given: Any, call_id: str | None) -> Iterator[BaseTool]:
    """In a node, the arguments are validated once, so the tool gets those that are judged."""
    site, arguments = RUNNING.get(), None
    if site is not None:
        tool, shown = validated(tool, given, call_id)
        if shown is None:
            shown = masked(tool, given) if isinstance(given, dict) else as_text(tool, given)
            shown = masks.bound(tool.name, shown)
        arguments = tool._filter_injected_args(shown)
    token = IN_RUN.set(InRun(tool.name, site, arguments))
    try:
        yield tool
    finally:
        IN_RUN.reset(token)


def with_gated_code(tool: BaseTool) -> BaseTool:
    """A copy for a `wrap_tool_call`, which may call the tool's functions with no `run`."""
    double = copy.copy(tool)
    for name, gate in (
        ("func", _gated),
        ("_run", _gated),
        ("coroutine", _agated),
        ("_arun", _agated),
    ):
        if callable(code := getattr(tool, name, None)):
            vars(double)[name] = gate(tool, code)
    return double


def _gated(tool: BaseTool, code: Callable[..., Any]) -> Any:
    @wraps(code)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _has_met_gate(tool):
            return code(*args, **kwargs)
        run_id = uuid4()
        GATE.start_tool(run_id, tool.name, _named(tool, code, args, kwargs))
        try:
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
        await in_thread(
            partial(GATE.start_tool, run_id, tool.name, _named(tool, code, args, kwargs))
        )
        try:
            result = await code(*args, **kwargs)
        except BaseException as error:
            await in_thread(partial(GATE.on_tool_error, error, run_id=run_id), shielded=True)
            raise
        await in_thread(partial(GATE.on_tool_end, result, run_id=run_id), shielded=True)
        return result

    return call


def _has_met_gate(tool: BaseTool) -> bool:
    run = IN_RUN.get()
    return run is not None and run.name == tool.name and run.site is RUNNING.get()


def _named(tool: Any, code: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments as the tool's own function gets them, without the injected ones."""
    if code in (tool._run, tool._arun):
        # These may only pass on what they are given.
        inner = getattr(tool, "coroutine", None) if code == tool._arun else None
        if inner := inner or getattr(tool, "func", None):
            kwargs = {name: value for name, value in kwargs.items() if name != "config"}
        code = inner or (tool._run if type(tool)._arun is BaseTool._arun else code)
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
