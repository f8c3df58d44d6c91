"""Every private name of the framework that the gate uses. A missing one is a refusal."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Awaitable, Callable
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any

import agents.tool
from agents import Agent, FunctionTool, Handoff
from agents.tool_context import ToolContext

from fednode.errors import Ungovernable
from fednode.sdk.calls import arguments_of

Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]


def _unknown(what: str) -> Ungovernable:
    return Ungovernable(
        f"this version of openai-agents does not let fednode reach {what}",
        remedy="Install openai-agents 0.28.",
    )


def check_version() -> None:
    """Tries each private name on a tool of our own, so that a change fails before any run."""

    def probe(number: int) -> None: ...

    try:
        body = body_of(agents.function_tool(probe))
        context = ToolContext(None, tool_name="probe", tool_call_id="1", tool_arguments="")
        mark_as_error(context)
        known = typed_arguments(body, context, '{"number": "1"}') == {"number": 1}
        running(Agent("probe").as_tool("probe", ""), Agent("probe"))
    except (AttributeError, KeyError, TypeError) as error:
        raise _unknown("a tool's arguments") from error
    if not known:
        raise _unknown("a tool's arguments")


def _holder(tool: FunctionTool) -> tuple[Any, str]:
    """Where the tool keeps its body, beneath the layer that turns exceptions into text."""
    invoker: Any = tool.on_invoke_tool
    if type(invoker).__name__ == "_MCPPolicyInvoker":
        invoker = invoker._invoke
    if isinstance(invoker, agents.tool._FailureHandlingFunctionToolInvoker):
        return invoker, "_invoke_tool_impl"
    return tool, "on_invoke_tool"


def body_of(tool: FunctionTool) -> Invoke:
    body: Invoke = getattr(*_holder(tool))
    return body


def with_body(tool: FunctionTool, body: Invoke) -> FunctionTool:
    copied = copy.copy(tool)
    holder, name = _holder(copied)
    if holder is _holder(tool)[0]:
        raise _unknown(f"the body of {tool.name!r}")
    # The framework's own approvals look for attributes of the body.
    setattr(holder, name, update_wrapper(body, body_of(tool), assigned=()))
    vars(body).pop("__wrapped__")
    return copied


def typed_arguments(body: Invoke, context: ToolContext[Any], text: str) -> dict[str, Any] | None:
    """Validates a `function_tool`'s arguments, and leaves those very objects for it to run on."""
    if not hasattr(body, "__agents_prepare_arguments__"):
        return None
    closure = inspect.getclosurevars(body).nonlocals
    prepared = context._function_tool_arguments or closure["_prepare_arguments"](
        text, context.tool_name
    )
    context._function_tool_arguments = prepared
    signature = closure["schema"].signature
    if closure["schema"].takes_context:
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    return arguments_of(signature, prepared.args, prepared.kwargs)


def mark_as_error(context: ToolContext[Any]) -> None:
    """The tool's answer is then exempt from its output schema."""
    setattr(context, agents.tool._DEFAULT_FAILURE_HANDLED_ATTR, True)


def agent_behind(tool: FunctionTool) -> Agent[Any] | None:
    agent: Agent[Any] | None = tool._agent_instance
    return agent


def running(tool: FunctionTool, agent: Agent[Any]) -> FunctionTool:
    """`as_tool` keeps its agent and all its options in a closure, so only that cell is changed."""
    copied = with_body(tool, _rebound(body_of(tool), agent_behind(tool), agent))
    copied._agent_instance = agent
    return copied


def _rebound(function: Any, old: Any, new: Agent[Any]) -> Invoke:
    """A copy of `function`, and of its decorators, that closes over `new` in place of `old`."""
    replacement: object = new
    if inner := getattr(function, "__wrapped__", None):
        old, replacement = inner, _rebound(inner, old, new)
    cells = getattr(function, "__closure__", None) or ()
    if not any(cell.cell_contents is old for cell in cells):
        raise _unknown(f"the agent behind a tool that runs {new.name!r}")
    closure = tuple(CellType(replacement) if cell.cell_contents is old else cell for cell in cells)
    return FunctionType(function.__code__, function.__globals__, closure=closure)


def target_of(handoff: Handoff[Any, Any]) -> Any:
    return handoff._agent_ref and handoff._agent_ref()


def set_target(handoff: Handoff[Any, Any], agent: Agent[Any]) -> None:
    handoff._agent_ref = weakref.ref(agent)
