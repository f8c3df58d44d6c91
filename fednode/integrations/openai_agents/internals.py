"""Every private name of the framework that the gate uses. A missing one is a refusal."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Awaitable, Callable
from functools import update_wrapper, wraps
from types import CellType, FunctionType
from typing import Any

import agents.run_state
import agents.tool
from agents import Agent, FunctionTool, Handoff, RunConfig, RunState, ToolApprovalItem
from agents.items import ModelResponse
from agents.mcp import MCPUtil
from agents.tool_context import ToolContext
from pydantic import BaseModel, TypeAdapter

from fednode.errors import Ungovernable
from fednode.graph.fields.object_state import is_of_framework
from fednode.sdk.run.functions import arguments_of

Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]


# On a model's response, and in its saved form: the ref of its outcome.
_REJECTED = "_fednode_rejected"
_SELECT_RUNS = "_select_function_tool_runs_for_resume"
_ANSWER = "fednode_answer"
_MCP_RESULTS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Pause(BaseException):
    """Makes a call an interruption. The framework would show an `Exception` to the model."""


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
        known = known and function_of(agents.function_tool(probe)) == (probe, False)
        parameters_of(running(Agent("probe").as_tool("probe", ""), Agent("probe")))
        parts_of(RunState(context, "", Agent("probe")))
        has_paused(context)
        run_config(None)
        handoff = agents.handoff(
            Agent("probe"), on_handoff=lambda _context, _input: None, input_type=int
        )
        known = known and None not in (input_of(handoff), model_of(body))
    except (AttributeError, ImportError, KeyError, TypeError) as error:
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


def model_of(body: Invoke) -> type[BaseModel] | None:
    """What validates a `function_tool`'s arguments."""
    if not hasattr(body, "__agents_prepare_arguments__"):
        return None
    model: type[BaseModel] = inspect.getclosurevars(body).nonlocals["schema"].params_pydantic_model
    return model


def function_of(tool: FunctionTool) -> tuple[Any, bool]:
    """The program's own code behind a tool, if there is any, and whether it takes the context."""
    body = body_of(tool)
    if hasattr(body, "__agents_prepare_arguments__"):
        return tool.__wrapped__, inspect.getclosurevars(body).nonlocals["schema"].takes_context
    if agent_behind(tool) is not None or is_of_framework(getattr(body, "func", body)):
        return None, False
    return body, True


def mark_as_error(context: ToolContext[Any]) -> None:
    """The tool's answer is then exempt from its output schema."""
    setattr(context, agents.tool._DEFAULT_FAILURE_HANDLED_ATTR, True)


def agent_behind(tool: FunctionTool) -> Agent[Any] | None:
    agent: Agent[Any] | None = tool._agent_instance
    return agent


def running(tool: FunctionTool, agent: Agent[Any]) -> FunctionTool:
    """`as_tool` keeps its agent and all its options in a closure, so only that cell is changed."""
    body = _rebound(body_of(tool), agent_behind(tool), agent)
    inner = vars(body).get("__wrapped__")
    copied = with_body(tool, body)
    if inner:
        vars(body)["__wrapped__"] = inner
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
    rebound = FunctionType(function.__code__, function.__globals__, closure=closure)
    if inner:
        vars(rebound)["__wrapped__"] = replacement
    return rebound


def parameters_of(tool: FunctionTool) -> TypeAdapter[Any] | None:
    """What validates the arguments of an agent that is used as a tool."""
    if agent_behind(tool) is None:
        return None
    closure = inspect.getclosurevars(inspect.unwrap(body_of(tool))).nonlocals
    adapter: TypeAdapter[Any] = closure["params_adapter"]
    return adapter


def input_of(handoff: Handoff[Any, Any]) -> TypeAdapter[Any] | None:
    """What validates an `input_type`. A `Handoff` that was built directly has none."""
    for part in getattr(handoff.on_invoke_handoff, "args", ()):
        if getattr(part, "__name__", "") == "_invoke_handoff_impl":
            adapter: TypeAdapter[Any] | None = inspect.getclosurevars(part).nonlocals[
                "type_adapter"
            ]
            return adapter
    return None


def target_of(handoff: Handoff[Any, Any]) -> Any:
    return handoff._agent_ref and handoff._agent_ref()


def set_target(handoff: Handoff[Any, Any], agent: Agent[Any]) -> None:
    handoff._agent_ref = weakref.ref(agent)


def run_config(given: Any) -> RunConfig:
    from agents.run_config import _coerce_run_config

    return _coerce_run_config({} if given is None else given)


def parts_of(state: RunState[Any, Any]) -> tuple[Any, Any, list[Any]]:
    """The agent that it goes on with, its first input, and the model's latest output."""
    output = [item for response in state._model_responses[-1:] for item in response.output]
    return state._current_agent, state._original_input, output


def note_answer(response: ModelResponse, ref: str) -> None:
    vars(response)[_ANSWER] = ref


def answer_in(state: RunState[Any, Any]) -> str | None:
    """The outcome that holds the model's latest output, if the state says."""
    return next((vars(response).get(_ANSWER) for response in state._model_responses[-1:]), None)


def has_paused(context: ToolContext[Any], *, still: bool = False) -> bool:
    """Whether the agent behind this call has paused. `still` asks once the call has returned."""
    from agents.agent_tool_state import (
        get_agent_tool_resume_state,
        get_agent_tool_state_scope,
        peek_agent_tool_run_result,
    )

    scope = get_agent_tool_state_scope(context)
    held = context.tool_call and peek_agent_tool_run_result(context.tool_call, scope_id=scope)
    return bool(getattr(held, "interruptions", None)) or (
        not still and get_agent_tool_resume_state(held) is not None
    )


def mcp_result_of(context: ToolContext[Any]) -> Any:
    return _MCP_RESULTS.pop(context, None)


def install() -> None:
    try:
        _let_calls_pause()
        _note_rejections()
        _note_mcp_results()
        _save_answers()
    except (AttributeError, ImportError) as error:
        raise _unknown("the runner") from error


def _let_calls_pause() -> None:
    """`needs_approval` will not do: it comes before guardrails, and `approve` goes around it."""
    from agents.run_internal import tool_execution

    inside = vars(tool_execution)
    executor: Any = tool_execution._FunctionToolBatchExecutor
    execute = executor._execute_single_tool_body

    @wraps(execute)
    async def pausing(self: Any, **given: Any) -> Any:
        try:
            return await execute(self, **given)
        except Pause:
            tool, call = given["func_tool"], given["task_state"].tool_run.tool_call
        item = ToolApprovalItem(
            agent=self.public_agent,
            raw_item=call,
            tool_name=tool.name,
            tool_namespace=given["tool_context"].tool_namespace,
            tool_origin=inside["get_function_tool_origin"](tool),
            tool_lookup_key=inside["get_function_tool_lookup_key_for_tool"](tool),
        )
        context = self.context_wrapper
        context._tool_invocations[call.call_id].executed = False
        if inside["has_mcp_approval_policy"](tool._mcp_tool_binding):
            context._bind_mcp_request(item)
        # The framework's own checks have passed, so on resuming only the peer is left to ask.
        context.approve_tool(item)
        return agents.FunctionToolResult(tool=tool, output=None, run_item=item)

    executor._execute_single_tool_body = pausing


def on_rejection(body: Invoke, rejected: Callable[[str, str | None], Awaitable[None]]) -> None:
    """It is given the call's id and the message, when a state is resumed with the call rejected."""
    vars(body)[_REJECTED] = rejected


def _note_rejections() -> None:
    """A rejected call never reaches its tool, and no hook is told of it."""
    from agents.run_internal import turn_resolution

    select = getattr(turn_resolution, _SELECT_RUNS)

    @wraps(select)
    async def selecting(*args: Any, record_rejection: Any, **given: Any) -> Any:
        async def noting(call_id: str, call: Any, tool: FunctionTool) -> None:
            if rejected := getattr(body_of(tool), _REJECTED, None):
                message = given["context_wrapper"].get_rejection_message(
                    tool.name,
                    call_id,
                    tool_namespace=getattr(call, "namespace", None),
                    existing_pending=given["approval_items_by_call_id"].get(call_id),
                )
                await rejected(call_id, message)
            await record_rejection(call_id, call, tool)

        return await select(*args, record_rejection=noting, **given)

    setattr(turn_resolution, _SELECT_RUNS, selecting)


def _save_answers() -> None:
    """A `RunState` has no place for data of ours, and its context is the program's."""
    save, load = RunState._serialize_model_responses, agents.run_state._deserialize_model_responses

    @wraps(save)
    def saving(state: RunState[Any, Any]) -> list[dict[str, Any]]:
        saved = save(state)
        if ref := answer_in(state):
            saved[-1][_ANSWER] = ref
        return saved

    @wraps(load)
    def loading(saved: list[dict[str, Any]]) -> list[ModelResponse]:
        responses = load(saved)
        if responses and isinstance(ref := saved[-1].get(_ANSWER), str):
            note_answer(responses[-1], ref)
        return responses

    setattr(RunState, save.__name__, saving)
    setattr(agents.run_state, load.__name__, loading)


def _note_mcp_results() -> None:
    """Nothing else sees an MCP result before its `isError` is dropped."""
    extract = MCPUtil._extract_custom_data

    async def noting(**given: Any) -> Any:
        if isinstance(given["context"], ToolContext):
            _MCP_RESULTS[given["context"]] = given["result"]
        return await extract(**given)

    setattr(MCPUtil, extract.__name__, staticmethod(noting))
