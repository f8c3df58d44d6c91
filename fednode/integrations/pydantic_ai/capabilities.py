"""The two capabilities that a governed run gets: one around all others, and one inside them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    CallToolsNode,
    ModelRetry,
    RunContext,
    ToolApproved,
    ToolDenied,
    ToolFailed,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import SkipToolExecution
from pydantic_ai.messages import RetryPromptPart, ToolCallPart, ToolReturn
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset

from fednode.integrations.common import call_values
from fednode.integrations.pydantic_ai import history, internals, model_gate
from fednode.integrations.pydantic_ai.tool_gates import DISPATCH, Dispatch, OuterGate, fields_of
from fednode.integrations.pydantic_ai.visit import AgentVisit
from fednode.sdk.run.ambient import having


@dataclass
class AroundAll(AbstractCapability[Any]):
    visit: AgentVisit

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        self.visit.has_gates = True
        return OuterGate(toolset, self.visit)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self.visit.check_not_durable([ctx.root_capability])

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, CallToolsNode) and node.tool_call_results:
            await self.visit.conversation.take_up(node.model_response)
            await record_results(self.visit, node.model_response.tool_calls, node.tool_call_results)
        return node

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        """A validator may hand the call out, and it then never comes to be executed."""
        try:
            return await handler(args)
        except (CallDeferred, internals.ValidationDeferral) as error:
            if isinstance(deferral := getattr(error, "deferral", error), CallDeferred):
                try:
                    await Dispatch(self.visit, ctx, call, call.tool_name).hand_out(deferral)
                except (CallDeferred, ApprovalRequired) as judged:
                    if deferral is error:
                        raise
                    error.deferral = judged  # type: ignore[union-attr]
                else:
                    raise ToolFailed(f"{call.tool_name} has run before.") from None
            raise

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        if (outer := DISPATCH.get()) is not None and outer.call.tool_call_id == call.tool_call_id:
            # That was a bridge to this tool, and is no step of its own.
            outer.is_judged = True
        dispatch = Dispatch(self.visit, ctx, call, call.tool_name)
        # Also where a hook or a wrapper acts on the call, and no tool is reached.
        await self.visit.conversation.take_up(history.last_response(ctx.messages))
        try:
            with having(DISPATCH, dispatch):
                result = await handler(args)
        except CallDeferred as deferral:
            if dispatch.is_judged:
                raise
            return await dispatch.hand_out(deferral)
        except SkipToolExecution as skip:
            skip.result = await _judged_result(dispatch, args, skip.result)
            raise
        return await _judged_result(dispatch, args, result)


@dataclass
class InsideAll(AbstractCapability[Any]):
    visit: AgentVisit

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost", wrapped_by=[AbstractCapability])

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self.visit.before_request(ctx, model_gate.names_in(request_context.model))
        return request_context

    async def before_output_process(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any
    ) -> Any:
        self.visit.output_context = ctx
        return output

    def get_wrapper_model(self, model: Model) -> Model:
        return model_gate.gated(model, self.visit)


async def record_results(
    visit: AgentVisit, asked: list[ToolCallPart], results: Mapping[str, Any]
) -> None:
    """What the program says of deferred calls. Its approval is none of the peer's."""
    for call in asked:
        result = results.get(call.tool_call_id, "skip")
        if isinstance(result, ToolDenied):
            note = None if result.message == ToolDenied().message else result.message
            await visit.conversation.deny(
                call.tool_call_id, note, visit.waiting.get(call.tool_call_id)
            )
        elif result != "skip" and not isinstance(result, ToolApproved):
            if isinstance(result, RetryPromptPart):
                result = ModelRetry("the call is to be made again")
            error = result if isinstance(result, Exception) else None
            if isinstance(result, ToolReturn) and result.content is None:
                result = result.return_value
            value = None if error else call_values.result(result)
            if not await visit.conversation.supply(call.tool_call_id, value, error):
                visit.supplied.add(call.tool_name)


async def _judged_result(dispatch: Dispatch, arguments: Any, result: Any) -> Any:
    """A result that no tool gave, such as a cache's, still needs admitting, and has its labels."""
    if dispatch.is_judged:
        return result
    if internals.is_bridge(dispatch.name):
        dispatch.name, text = internals.call_behind(dispatch.call)
        arguments = json.loads(text)

    async def give() -> Any:
        return result

    return await dispatch.judge(dispatch.name, fields_of(dispatch.name, arguments), give)
