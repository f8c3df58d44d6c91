"""The gates that stand before a model call, a tool and a hand-off."""

from __future__ import annotations

import copy
import inspect
import json
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from agents import Agent, AgentHooks, FunctionTool, Handoff, ModelBehaviorError, RunContextWrapper
from agents.items import ModelResponse
from agents.tool_context import ToolContext

from fednode.errors import FednodeError, InvalidInput, Ungovernable
from fednode.graph.node import Refused
from fednode.integrations.openai_agents import internals
from fednode.integrations.openai_agents.conversation import Conversation
from fednode.integrations.plain import plain
from fednode.sdk import ambient
from fednode.sdk.run import Run

Context = RunContextWrapper[Any]

# The conversations begun inside the tool call that this task belongs to.
_NESTED: ContextVar[dict[int, Conversation] | None] = ContextVar("fednode_nested", default=None)


class Gates:
    def __init__(self, run: Run | None, labels: Mapping[str, Sequence[str]]) -> None:
        self._run = run
        self._labels = labels
        # By their `usage`: the one object that all the contexts of a `Runner.run` share.
        self._open: dict[int, Conversation] = {}
        # By the calls that they wait on, since a run that is resumed has a new context. The
        # lineage is part of the key: another run's history may hold the same call id.
        self._waiting: dict[tuple[str, str], Conversation] = {}

    async def before_model(self, context: Context, name: str, system: Any, items: Any) -> None:
        items = plain(items)
        calls = [item.get("call_id") for item in items if isinstance(item, dict)]
        conversation = self._find(context, calls) or self._begin(context)
        self._forget_calls(conversation)
        fields = {"instructions": system, "input": items}
        await conversation.ask(name, fields, self._labels.get(name, ()))

    async def after_model(self, context: Context, response: ModelResponse) -> None:
        conversation = self._asking(context)
        await conversation.answered(response.output)
        for item in response.output:
            if call := getattr(item, "call_id", None):
                self._waiting[conversation.lineage, call] = conversation

    async def after_run(self, context: Context, output: Any) -> None:
        if (conversation := self._scope().pop(id(context.usage), None)) is not None:
            self._forget_calls(conversation)
            await conversation.finish(output)

    def tool(self, tool: FunctionTool) -> FunctionTool:
        body, name = internals.body_of(tool), tool.qualified_name

        async def gated(context: ToolContext[Any], text: str) -> Any:
            conversation = self._asking(context, [context.tool_call_id])
            arguments = internals.typed_arguments(body, context, text)
            if arguments is None:
                arguments = _object_in(text)
                text = json.dumps(arguments)
            fields = {key: plain(value) for key, value in arguments.items()}
            admitted = False

            async def work() -> Any:
                nonlocal admitted
                admitted = True
                nested: dict[int, Conversation] = {}
                token = _NESTED.set(nested)
                try:
                    return await body(context, text)
                except Exception:
                    for unfinished in list(nested.values()):
                        await unfinished.finish(failed=True)
                    raise
                finally:
                    _NESTED.reset(token)

            try:
                return await conversation.use_tool(name, fields, self._labels.get(name, ()), work)
            except Refused as refused:
                if admitted:
                    raise
                internals.mark_as_error(context)
                return _told(refused)
            except FednodeError as error:
                if not admitted and not isinstance(error, InvalidInput):
                    conversation.failure = error
                raise

        return internals.with_body(tool, gated)

    def handoff(
        self, original: Handoff[Any, Any], govern: Callable[[Any], Agent[Any]]
    ) -> Handoff[Any, Any]:
        name, to = original.tool_name, original.agent_name

        async def invoke(context: Context, text: str) -> Agent[Any]:
            conversation, fields = self._asking(context), _object_in(text)
            await conversation.hand_off(name, to, fields, self._labels.get(name, ()))
            try:
                agent = govern(await original.on_invoke_handoff(context, json.dumps(fields)))
                if agent.name != to:
                    raise Ungovernable(
                        f"{name!r} was admitted for {to!r}, but leads to {agent.name!r}",
                        remedy="Give each agent a hand-off of its own.",
                    )
            except Exception:
                await conversation.hand_back(failed=True)
                raise
            return agent

        async def on_failure(context: Context, error: Exception) -> str:
            if isinstance(error, Refused):
                return _told(error)
            if original.failure_error_function is None or isinstance(error, FednodeError):
                raise error
            message = original.failure_error_function(context, error)
            return await message if inspect.isawaitable(message) else message

        gated = copy.copy(original)
        gated.on_invoke_handoff, gated.failure_error_function = invoke, on_failure
        if target := internals.target_of(original):
            internals.set_target(gated, govern(target))
        return gated

    def _scope(self) -> dict[int, Conversation]:
        nested = _NESTED.get()
        return self._open if nested is None else nested

    def _enclosing_run(self) -> Run:
        run = self._run if _NESTED.get() is None else None
        return run or ambient.current_run("a governed agent")

    def _begin(self, context: Context) -> Conversation:
        return self._keep(context, Conversation(self._enclosing_run()))

    def _keep(self, context: Context, conversation: Conversation) -> Conversation:
        scope, key = self._scope(), id(context.usage)
        scope[key] = conversation
        weakref.finalize(context.usage, scope.pop, key, None)
        return conversation

    def _find(self, context: Context, calls: Iterable[Any]) -> Conversation | None:
        if (conversation := self._scope().get(id(context.usage))) is not None:
            return conversation
        lineage = self._enclosing_run().lineage
        waiting = next(filter(None, (self._waiting.get((lineage, call)) for call in calls)), None)
        return waiting and self._keep(context, waiting)

    def _asking(self, context: Context, calls: Iterable[str] = ()) -> Conversation:
        if (conversation := self._find(context, calls)) is None:
            raise Ungovernable(
                "the model call that asked for this is not known, and so neither are its labels",
                remedy="Resume a RunState with the governed agent and the run that began it.",
            )
        return conversation

    def _forget_calls(self, conversation: Conversation) -> None:
        for call, waiting in list(self._waiting.items()):
            if waiting is conversation:
                self._waiting.pop(call, None)


class Hooks(AgentHooks[Any]):
    """Hooks rather than a wrapped model, which `RunConfig(model=...)` would go around."""

    def __init__(self, gates: Gates, own: AgentHooks[Any] | None) -> None:
        self._gates = gates
        self._own = own = own or AgentHooks[Any]()
        for name in ("on_start", "on_handoff", "on_tool_start", "on_tool_end"):
            setattr(self, name, getattr(own, name))

    async def on_llm_start(
        self, context: Context, agent: Agent[Any], system_prompt: str | None, input_items: Any
    ) -> None:
        await self._own.on_llm_start(context, agent, system_prompt, input_items)
        await self._gates.before_model(context, agent.name, system_prompt, input_items)

    async def on_llm_end(
        self, context: Context, agent: Agent[Any], response: ModelResponse
    ) -> None:
        await self._gates.after_model(context, response)
        await self._own.on_llm_end(context, agent, response)

    async def on_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await self._gates.after_run(context, output)
        await self._own.on_end(context, agent, output)


def _object_in(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ModelBehaviorError("The arguments must be a JSON object.")
    return arguments


def _told(refused: Refused) -> str:
    waits = " It waits for an approval." if refused.approvable else ""
    return f"Error: {refused.refusal.name} was refused, and did not run. {refused.reason}{waits}"
