"""The gates that stand before a model call, a tool and a hand-off."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from agents import Agent, AgentHooks, FunctionTool, Handoff, ModelBehaviorError, RunContextWrapper
from agents.items import ModelResponse
from agents.tool_context import ToolContext
from pydantic import TypeAdapter, ValidationError

from fednode.errors import FednodeError, InvalidInput, Ungovernable
from fednode.graph.fields.argument_types import RECEIVER, Receiver, check_not_reserved, receiver_of
from fednode.graph.fields.values import Unencodable
from fednode.graph.node import Refused
from fednode.integrations.common import call_values, hosted_tools
from fednode.integrations.common.conforming import Nonconforming, conformed
from fednode.integrations.openai_agents import hosted, internals, secrets
from fednode.integrations.openai_agents.conversation import Conversation
from fednode.integrations.openai_agents.runner import IN_TOOL, Adopt, current_visit
from fednode.sdk.run import ambient
from fednode.sdk.run.results.restoring import result_of
from fednode.sdk.run.results.storing import error_in, output_result
from fednode.sdk.run.run import Run
from fednode.sdk.run.step import Step

Context = RunContextWrapper[Any]


class Gates:
    def __init__(
        self, run: Run | None, labels: Mapping[str, Sequence[str]], ungated: set[str]
    ) -> None:
        self._run = run
        self.labels = labels
        self.ungated = ungated
        self._take_secrets: set[str] = set()
        # The tools and hand-offs whose parameters have been seen.
        self._known: set[str] = set()

    def check_allowed(self, without_gate: Mapping[str, str]) -> None:
        hosted_tools.check_allowed(without_gate, self.ungated)

    async def before_model(self, agent: Agent[Any], system: Any, items: Any) -> None:
        config = current_visit().config
        model = hosted.model_of(agent, config)
        without_gate = hosted.without_gate(agent, model, config) | hosted.added_by(items)
        self.check_allowed(without_gate)
        conversation = await self._conversation()
        recorded = self._recorded_input(conversation.run, items)
        fields = {"model": model, "instructions": system, "input": recorded}
        # An ungated tool has no step, so its labels go on each prompt that may use it.
        labels = self._labels(agent.name, model, *without_gate)
        await conversation.ask(agent.name, fields, labels, self.labels)

    async def after_model(self, response: ModelResponse) -> None:
        conversation = await self._conversation()
        if answer := await conversation.answered(self._recorded(conversation.run, response.output)):
            internals.note_answer(response, answer.ref)
        if not self.ungated:
            used = hosted.run_by_provider(response.output)
            self.check_allowed({name: f"{name!r}, which the model has used" for name in used})

    async def after_run(self, output: Any) -> None:
        await (await self._conversation()).finish(call_values.result(output))

    def tool(self, tool: FunctionTool) -> FunctionTool:
        body, name = internals.body_of(tool), tool.qualified_name
        model = internals.model_of(body)
        adapter = internals.parameters_of(tool) if model is None else TypeAdapter(model)
        self._learn(tool.name, secrets.marked_schema(adapter, tool.params_json_schema))

        function, takes_context = internals.function_of(tool)
        held = [] if (receiver := receiver_of(function)) is None else [receiver]

        async def gated(context: ToolContext[Any], text: str) -> Any:
            conversation, call = await self._conversation(), context.tool_call_id
            arguments, text = _arguments(tool, context, text)
            fields = call_values.arguments(arguments)
            check_not_reserved(fields, RECEIVER)
            if held or takes_context:
                given = {"context": context.context} if takes_context else {}
                fields[RECEIVER] = Receiver(*held, given=given)
            try:
                step = await conversation.admit_tool(
                    call, name, fields, self._labels(name), again=internals.has_paused(context)
                )
            except Refused as refused:
                if refused.approvable:
                    raise internals.Pause from None
                internals.mark_as_error(context)
                return _told(refused)
            except FednodeError as error:
                if not isinstance(error, InvalidInput):
                    conversation.failure = error
                raise
            if step.outcome is not None:
                return result_of(step.outcome)
            return await _run_tool(conversation, step, context, lambda: body(context, text))

        async def rejected(call_id: str, message: str | None) -> None:
            await (await self._conversation()).decline(call_id, message)

        governed = internals.with_body(tool, gated)
        internals.on_rejection(gated, rejected)
        return governed

    def handoff(self, original: Handoff[Any, Any], govern: Adopt) -> Handoff[Any, Any]:
        name, to = original.tool_name, original.agent_name
        schema = secrets.marked_schema(internals.input_of(original), original.input_json_schema)
        self._learn(name, schema)

        async def invoke(context: Context, text: str) -> Agent[Any]:
            conversation = await self._conversation()
            fields = _conformed(_object_in(text), original.input_json_schema)

            async def transfer() -> Agent[Any]:
                agent = govern(await original.on_invoke_handoff(context, json.dumps(fields)))
                if agent.name != to:
                    raise Ungovernable(
                        f"{name!r} was admitted for {to!r}, but leads to {agent.name!r}",
                        remedy="Give each agent a hand-off of its own.",
                    )
                return agent

            shown = secrets.bound(fields, schema)
            return await conversation.hand_off(name, to, shown, self._labels(name), transfer)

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

    def _learn(self, name: str, schema: Mapping[str, Any]) -> None:
        self._known.add(name)
        if secrets.takes_secret(schema):
            self._take_secrets.add(name)

    def _recorded(self, run: Run, items: Any) -> Any:
        """A model's request for a tool spells out its arguments, secrets included."""
        return self._masked(run, items, self._mask_if_secret)

    def _recorded_input(self, run: Run, items: Any) -> Any:
        """It may hold another agent's calls, and nothing says which of those took a secret."""
        return self._masked(
            run, items, lambda call: self._mask_if_secret(call) or self._mask_if_unknown(call)
        )

    def _masked(
        self, run: Run, items: Any, mask_for: Callable[[dict[str, Any]], str | None]
    ) -> Any:
        recorded = _form_of(items)
        found = secrets.mask_calls(recorded, mask_for, self._known - self._take_secrets)
        return secrets.taught_to(run.lineage, found, recorded)

    def _mask_if_secret(self, call: dict[str, Any]) -> str | None:
        return "<holds a secret>" if str(call.get("name")) in self._take_secrets else None

    def _mask_if_unknown(self, call: dict[str, Any]) -> str | None:
        is_function = call.get("type", "function_call") == "function_call"
        is_unknown = is_function and str(call.get("name")) not in self._known
        return "<may hold a secret>" if is_unknown else None

    def _labels(self, *names: str) -> Iterable[str]:
        return sorted({label for name in names for label in self.labels.get(name, ())})

    async def _conversation(self) -> Conversation:
        run = None if IN_TOOL.get() else self._run
        return await current_visit().conversation(
            lambda: run or ambient.current_run("a governed agent"),
            self._recorded,
            self._recorded_input,
        )


def _form_of(items: Any) -> Any:
    """A list of its own, whose items may be the framework's."""
    form = call_values.history_result(items)
    if isinstance(form, Unencodable) and isinstance(items, list):
        # As one text, it would hold every call's arguments.
        return [call_values.result(item) for item in items]
    return form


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
        await self._gates.before_model(agent, system_prompt, input_items)

    async def on_llm_end(
        self, context: Context, agent: Agent[Any], response: ModelResponse
    ) -> None:
        await self._gates.after_model(response)
        await self._own.on_llm_end(context, agent, response)

    async def on_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await self._gates.after_run(output)
        await self._own.on_end(context, agent, output)


async def _run_tool(
    conversation: Conversation,
    step: Step,
    context: ToolContext[Any],
    body: Callable[[], Awaitable[Any]],
) -> Any:
    token = IN_TOOL.set(True)
    try:
        result = await conversation.work(body)
        if internals.has_paused(context, still=True):
            # The step stays open until the agent inside it has finished.
            return result
        output_result(step, call_values.result(result))
    except BaseException as error:
        await conversation.end_tool(context.tool_call_id, step, error)
        if isinstance(error, Ungovernable):
            conversation.failure = error
        raise
    finally:
        IN_TOOL.reset(token)
    failure = error_in(internals.mcp_result_of(context) or result)
    await conversation.end_tool(context.tool_call_id, step, failure)
    return result


def _arguments(
    tool: FunctionTool, context: ToolContext[Any], text: str
) -> tuple[dict[str, Any], str]:
    """What will really run, and the text that makes it so."""
    body = internals.body_of(tool)
    if (typed := internals.typed_arguments(body, context, text)) is not None:
        return secrets.with_excluded_bound(typed, internals.model_of(body)), text
    given = _object_in(text)
    if (parameters := internals.parameters_of(tool)) is not None:
        try:
            return dict(parameters.dump_python(parameters.validate_python(given))), text
        except ValidationError:
            raise ModelBehaviorError(f"Invalid JSON input for tool {tool.name}") from None
    given = _conformed(given, tool.params_json_schema)
    return secrets.bound(given, tool.params_json_schema), json.dumps(given)


def _conformed(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    try:
        return conformed(arguments, schema)
    except Nonconforming as error:
        raise ModelBehaviorError(str(error)) from None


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
    return f"Error: {refused.refusal.name} was refused, and did not run. {refused.for_model}{waits}"
