"""Every private name of Pydantic AI that the gates use."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from pydantic_core import SchemaValidator

from fednode import extras
from fednode.errors import Ungovernable

with extras.importing("pydantic-ai", "governing a Pydantic AI agent", Ungovernable):
    from pydantic_ai import Agent, Tool, _agent_graph, _output
    from pydantic_ai._function_schema import FunctionSchema
    from pydantic_ai._run_context import find_durability
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.messages import ToolCallPart
    from pydantic_ai.tool_manager import _ValidationDeferral

ValidationDeferral = _ValidationDeferral
AGENTS_OWN_TOOLS = "<agent>"
_REALTIME = "_resolve_realtime_session"
_COMPACTION = "CompactionModelRequest"
_BRIDGE = re.compile("call_[a-z]+_[0-9a-f]+_tool")
_MCP_SENDER = "_call_tool_checked"
_OUTPUT_CALLERS = ("execute_output_function", "execute_choice_action")

Caller = Callable[..., Awaitable[Any]]


def check_version() -> None:
    _need(Agent, "_infer_name_from_generator")
    _need(Agent, _REALTIME)
    _need(_agent_graph, _COMPACTION)
    for name in _OUTPUT_CALLERS:
        _need(_output, name)
    # Without it, nothing would show which arguments are secrets.
    if core_schema_of(Tool(check_version).function_schema.validator) is None:
        raise _lacking("validator that can be read")


def infer_name(agent: Agent[Any, Any], frame: FrameType | None) -> None:
    agent._infer_name_from_generator(frame)


def is_durable(capabilities: Iterable[Any]) -> bool:
    engines = (find_durability(one) for one in capabilities if isinstance(one, AbstractCapability))
    return any(engine is not None and engine.in_durable_context for engine in engines)


def wrap_output_callers(
    of_function: Callable[[Caller], Caller], of_choice: Callable[[Caller], Caller]
) -> None:
    for name, wrap in zip(_OUTPUT_CALLERS, (of_function, of_choice), strict=True):
        setattr(_output, name, wrap(getattr(_output, name)))


def wrap_compacting_models(wrap: Callable[[Any], Any]) -> None:
    """The framework gives a compaction the model with no capability's wrapper."""
    request = getattr(_agent_graph, _COMPACTION)
    setattr(_agent_graph, _COMPACTION, lambda model, **rest: request(model=wrap(model), **rest))


def wrap_realtime(wrap: Callable[[Any], Any]) -> None:
    setattr(Agent, _REALTIME, wrap(getattr(Agent, _REALTIME)))


def function_schema_of(toolset: Any, name: str, tool: Any) -> Any:
    schema = getattr(tool.call_func, "__self__", None)
    if isinstance(schema, FunctionSchema):
        return schema
    # A wrapper has put a function of its own in front.
    return toolset.tools[tool.original_name or name].function_schema


def core_schema_of(validator: Any) -> Any:
    """None for a validator that is not Pydantic's."""
    # The framework's own wrapper, and that of Pydantic's plugins.
    for held in ("validator", "_schema_validator"):
        validator = getattr(validator, held, validator)
    return validator.__reduce__()[1][0] if isinstance(validator, SchemaValidator) else None


def excluded_parameters(schema: FunctionSchema) -> list[str]:
    fields = schema.parameter_fields
    return [name for name, field in fields.items() if field.get("serialization_exclude")]


def text_outputs(agent_run: Any) -> Iterator[tuple[Any, Any]]:
    """The validator and the JSON schema of each output that the model writes as text."""
    processor = agent_run.ctx.deps.output_schema.text_processor
    if (definition := getattr(processor, "object_def", None)) is not None:
        yield getattr(processor, "validator", None), definition.json_schema
        for member in getattr(processor, "_processors", {}).values():
            yield member.validator, None


def is_bridge(tool: str) -> bool:
    """The framework offers tools with untrusted descriptions through one that calls them."""
    return _BRIDGE.fullmatch(tool) is not None


def call_behind(call: ToolCallPart) -> tuple[str, Any]:
    """The tool that it is for, and the arguments as the model wrote them."""
    if not is_bridge(call.tool_name):
        return call.tool_name, call.args
    given = call.args_as_dict()
    return str(given.get("tool_name")), given.get("args_json")


def mcp_sender(kind: type) -> Any:
    return _need(kind, _MCP_SENDER)


def set_mcp_sender(kind: type, sender: Caller) -> None:
    setattr(kind, _MCP_SENDER, sender)


def mcp_result_as_json(result: Any) -> dict[str, Any]:
    content = [
        part.model_dump(mode="json", by_alias=True, exclude_none=True) for part in result.content
    ]
    return {
        "content": content,
        "structuredContent": result.structured_content,
        "isError": result.is_error,
    }


def mcp_result_from_json(recorded: dict[str, Any]) -> Any:
    from fastmcp.client.client import CallToolResult
    from mcp import types

    result = types.CallToolResult.model_validate(recorded)
    return CallToolResult(result.content, result.structured_content, None, is_error=result.is_error)


def _need(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _lacking(f"{owner.__name__}.{name}")
    return getattr(owner, name)


def _lacking(what: str) -> Ungovernable:
    return Ungovernable(
        f"this version of Pydantic AI has no {what}",
        remedy="In a clone of fednode, run: pip install '.[pydantic-ai]'",
    )
