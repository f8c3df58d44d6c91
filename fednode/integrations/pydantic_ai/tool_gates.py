"""Where a tool's call is judged: after all that could rewrite its arguments.

A function tool is judged as its function is called, and an MCP tool as its request is sent. Any
other tool is judged before the toolsets get it, and again if it then changes or is repeated.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial, wraps
from typing import Any, NoReturn

from pydantic_ai import CallDeferred, ModelRetry, RunContext
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset

from fednode.integrations.common.conforming import Nonconforming, conformed
from fednode.integrations.pydantic_ai import calls, internals, secrets
from fednode.integrations.pydantic_ai.visit import AgentVisit
from fednode.sdk.run.ambient import having

Arguments = dict[str, Any]
_GATED = "_fednode_gated"


@dataclass
class Dispatch:
    """One of the model's calls, on its way through capabilities and toolsets."""

    visit: AgentVisit
    context: RunContext[Any]
    call: ToolCallPart
    # As the model knows it.
    name: str
    # None once its own code runs, whose calls are of other tools.
    tool: ToolsetTool[Any] | None = None
    # An MCP tool's name on its server.
    own_name: str | None = None
    is_judged: bool = False
    # The step that an outer gate has admitted for it.
    outer: calls.EnclosingCall | None = None

    def is_for(self, tool: ToolsetTool[Any]) -> bool:
        """A wrapper may have renamed the tool, but keeps its validator."""
        return self.tool is not None and self.tool.args_validator is tool.args_validator

    async def as_confirmed(self, context: RunContext[Any]) -> RunContext[Any]:
        """A yes to the peer's pause is no answer to a question that the tool has yet to ask."""
        if not context.tool_call_approved or (self.tool and self.tool.tool_def.defer):
            return context
        if await self.visit.conversation.was_only_held_by_peer(self.call.tool_call_id):
            return replace(context, tool_call_approved=False)
        return context

    async def judge(self, name: str, fields: Mapping[str, Any], body: calls.Body) -> Any:
        self.is_judged = True
        return await calls.as_tool(self.visit, self.context, name, fields, body)

    async def judge_outside(self, name: str, arguments: Arguments, body: calls.Body) -> Any:
        """At a gate that may have others behind it."""

        async def inside() -> Any:
            with having(DISPATCH, replace(self, outer=calls.ADMITTED.get())):
                return await body()

        return await self.judge(name, fields_of(name, arguments), inside)

    async def judge_last(
        self, name: str, arguments: Arguments, fields: Arguments, body: calls.Body
    ) -> Any:
        """At the gate behind which the tool itself runs."""

        async def inside() -> Any:
            with having(DISPATCH, replace(self, tool=None, own_name=None, outer=None)):
                return await body()

        if self.passes(Dispatch, name, arguments):
            return await inside()
        return await self.judge(name, fields, inside)

    def passes(self, gate: object, name: str, arguments: Arguments) -> bool:
        """An outer gate has admitted just this call, and it has not come by here before."""
        outer = self.outer
        if outer is None or outer.name != name or gate in outer.passed:
            return False
        if outer.spelt != calls.spelt(fields_of(name, arguments)):
            return False
        outer.passed.add(gate)
        return True

    async def hand_out(self, deferral: CallDeferred) -> Any:
        """Whoever runs the call reads it as the model wrote it. Returns only a recorded result."""

        async def defer() -> NoReturn:
            raise deferral

        return await self.judge(self.name, fields_of(self.name, self.call.args_as_dict()), defer)


DISPATCH: ContextVar[Dispatch | None] = ContextVar("fednode_pydantic_dispatch", default=None)


def fields_of(name: str, arguments: Mapping[str, Any]) -> Arguments:
    return calls.json_fields(arguments, secrets.schemas_of(name))


@dataclass
class OuterGate(WrapperToolset[Any]):
    visit: AgentVisit
    _external: set[str] = field(default_factory=set)
    # The ids of the validators of the tools that have a gate of their own.
    _gated_inside: set[int] = field(default_factory=set)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """An external tool becomes one that defers when it is called, and so comes by the gate."""
        tools = dict(await super().get_tools(ctx))
        self.visit.learn_tools(tools)
        self._gated_inside = set()
        self.wrapped.apply(self._look_at)
        for name, tool in tools.items():
            self._external.discard(name)
            if tool.tool_def.kind == "external":
                self._external.add(name)
                tools[name] = replace(tool, tool_def=replace(tool.tool_def, kind="function"))
        return tools

    async def call_tool(
        self, name: str, tool_args: Arguments, ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        dispatch = DISPATCH.get()
        if dispatch is None:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        dispatch.name, dispatch.tool = name, tool
        if name in self._external:
            return await dispatch.hand_out(CallDeferred())
        if id(tool.args_validator) in self._gated_inside:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        _gate_toolsets_like(tool.toolset)
        ctx = await dispatch.as_confirmed(ctx)
        call = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        return await dispatch.judge_outside(name, tool_args, call)

    def _look_at(self, toolset: AbstractToolset[Any]) -> None:
        mcp = sys.modules.get("pydantic_ai.mcp")
        if mcp is not None and isinstance(toolset, mcp.MCPToolset):
            _gate_mcp(mcp.MCPToolset)
            if type(toolset).call_tool is mcp.MCPToolset.call_tool:
                self._gated_inside.add(id(mcp.TOOL_SCHEMA_VALIDATOR))
        elif isinstance(toolset, FunctionToolset):
            if type(toolset).call_tool is FunctionToolset.call_tool:
                tools = toolset.tools.values()
                self._gated_inside.update(id(one.function_schema.validator) for one in tools)
        else:
            _gate_toolsets_like(toolset)


def gate_functions() -> None:
    call_tool = FunctionToolset.call_tool

    @wraps(call_tool)
    async def gated(self: Any, name: str, tool_args: Arguments, ctx: Any, tool: Any) -> Any:
        if (dispatch := DISPATCH.get()) is None:
            return await call_tool(self, name, tool_args, ctx, tool)
        call = partial(call_tool, self, name, tool_args, await dispatch.as_confirmed(ctx), tool)
        shown = dispatch.name if dispatch.is_for(tool) else name
        schema = internals.function_schema_of(self, name, tool)
        fields = calls.function_fields(schema, tool_args, ctx)
        return await dispatch.judge_last(shown, tool_args, fields, call)

    FunctionToolset.call_tool = gated  # type: ignore[method-assign]


@cache
def _gate_mcp(kind: Any) -> None:
    call_tool, send = kind.call_tool, internals.mcp_sender(kind)

    @wraps(call_tool)
    async def noted(self: Any, name: str, tool_args: Arguments, ctx: Any, tool: Any) -> Any:
        if (dispatch := DISPATCH.get()) is not None and dispatch.is_for(tool):
            dispatch.own_name = name
        return await call_tool(self, name, tool_args, ctx, tool)

    @wraps(send)
    async def gated(self: Any, name: str, args: Arguments, **options: Any) -> Any:
        if (dispatch := DISPATCH.get()) is None:
            return await send(self, name, args, **options)
        shown = dispatch.name if name == dispatch.own_name else name
        listed = {one.name: one.input_schema for one in await self.list_tools()}
        schema = listed.get(name, {})
        try:
            # So that the server has nothing to convert.
            args = conformed(args, schema)
        except Nonconforming as error:
            raise ModelRetry(str(error)) from None
        fields = calls.json_fields(args, secrets.schemas_with_secrets(None, schema))
        sent: list[Any] = []

        async def call() -> Any:
            sent.append(await send(self, name, args, **options))
            return internals.mcp_result_as_json(sent[0])

        result = await dispatch.judge_last(shown, args, fields, call)
        return sent[0] if sent else internals.mcp_result_from_json(result)

    kind.call_tool = noted
    internals.set_mcp_sender(kind, gated)


def _gate_toolsets_like(toolset: AbstractToolset[Any]) -> None:
    """For a class of the program's own, which may do anything with a call."""
    kind = next(one for one in type(toolset).__mro__ if "call_tool" in vars(one))
    call_tool: Callable[..., Awaitable[Any]] = vars(kind)["call_tool"]
    if kind.__module__.startswith(("pydantic_ai.", "fednode.")) or hasattr(call_tool, _GATED):
        return

    @wraps(call_tool)
    async def gated(self: Any, name: str, tool_args: Arguments, ctx: Any, tool: Any) -> Any:
        call = partial(call_tool, self, name, tool_args, ctx, tool)
        if (dispatch := DISPATCH.get()) is None:
            return await call()
        shown = dispatch.name if dispatch.is_for(tool) else name
        if dispatch.passes((kind, id(self)), shown, tool_args):
            return await call()
        return await dispatch.judge_outside(shown, tool_args, call)

    setattr(gated, _GATED, True)
    kind.call_tool = gated  # type: ignore[attr-defined]
