"""The gate before each request that a model is sent."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from fednode.errors import Ungovernable
from fednode.integrations.pydantic_ai import history, hosted
from fednode.integrations.pydantic_ai.conversation import Prompt
from fednode.integrations.pydantic_ai.messages import unrecorded_results
from fednode.integrations.pydantic_ai.visit import AgentVisit


def gated(model: Model, visit: AgentVisit, *, is_aside: bool = False) -> Model:
    """Each member of a `FallbackModel` gets a gate, so that a rule sees which one is asked."""
    if isinstance(model, FallbackModel):
        model = copy.copy(model)
        model.models = [gated(one, visit, is_aside=is_aside) for one in model.models]
        return model
    if isinstance(model, WrapperModel) and len(list(names_in(model))) > 1:
        model = copy.copy(model)
        model.wrapped = gated(model.wrapped, visit, is_aside=is_aside)
        return model
    # A sub-agent may be given the model of the run around it.
    return ModelGate(model.wrapped if isinstance(model, ModelGate) else model, visit, is_aside)


def names_in(model: Model) -> Iterator[str]:
    if isinstance(model, FallbackModel):
        for one in model.models:
            yield from names_in(one)
    elif isinstance(model, WrapperModel):
        yield from names_in(model.wrapped)
    else:
        yield model.model_name


class ModelGate(WrapperModel):
    def __init__(self, wrapped: Model, visit: AgentVisit, is_aside: bool) -> None:
        super().__init__(wrapped)
        self._visit = visit
        self._is_aside = is_aside

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async with self._asking(messages, model_settings, model_request_parameters) as prompt:
            response = await super().request(messages, model_settings, model_request_parameters)
        # A model may hand out one object many times.
        response = copy.copy(response)
        response.metadata = await self._answered(prompt, response)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        asked = messages, model_settings, model_request_parameters
        left: GeneratorExit | None = None
        async with (
            self._asking(*asked) as prompt,
            super().request_stream(*asked, run_context) as stream,
        ):
            try:
                yield stream
            except GeneratorExit as error:
                # The reader has had enough, and the answer is what came until then.
                left = error
        stream.metadata = await self._answered(prompt, stream.get())
        if left is not None:
            raise left

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        """It sends the provider the whole request."""
        asked = messages, model_settings, model_request_parameters
        async with self._asking(*asked, is_aside=True) as prompt:
            usage = await super().count_tokens(*asked)
        await self._visit.conversation.answered(prompt, {"input_tokens": usage.input_tokens}, None)
        return usage

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        sent = request_context
        asked = sent.messages, sent.model_settings, sent.model_request_parameters
        async with self._asking(*asked, is_aside=True) as prompt:
            response = await super().compact_messages(sent, instructions=instructions)
        parts = self._visit.transcriber().parts(response)
        answer = await self._visit.conversation.answered(prompt, parts, None)
        response.metadata = history.marked(response.metadata, answer, prompt.after)
        return response

    async def batch_encode(self, request: Any) -> NoReturn:
        raise Ungovernable(
            "a batched request has no gate", remedy="Remove `BatchModelRequests` from the agent."
        )

    @asynccontextmanager
    async def _asking(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        *,
        is_aside: bool = False,
    ) -> AsyncIterator[Prompt]:
        """It records a failure. An answer is for the caller to record."""
        visit, model = self._visit, self.model_name
        without_gate = hosted.without_gate(self.wrapped, settings, parameters)
        visit.terms.check_allowed(without_gate)
        instructions = "\n\n".join(part.content for part in parameters.instruction_parts or ())
        fields = {
            "model": model,
            "instructions": instructions or None,
            "messages": visit.transcriber().messages(messages),
        }
        # These tools have no step, so their labels go on each request that may use their results.
        stepless = (*without_gate, *visit.supplied, *unrecorded_results(messages))
        labels = visit.terms.labels_of(visit.name, model, *stepless)
        conversation, is_aside = visit.conversation, is_aside or self._is_aside
        prompt = await conversation.ask(visit.name, fields, labels, messages, is_aside=is_aside)
        try:
            yield prompt
        except BaseException as error:
            await conversation.end_prompt(prompt, error)
            raise

    async def _answered(self, prompt: Prompt, response: ModelResponse) -> dict[str, Any]:
        """Gives the response's new metadata."""
        visit, calls = self._visit, [call.tool_call_id for call in response.tool_calls]
        answer = await visit.conversation.answered(
            prompt, visit.transcriber().parts(response), None if self._is_aside else calls
        )
        if not visit.terms.ungated:
            try:
                visit.terms.check_allowed(hosted.run_by_provider(response))
            except Ungovernable as error:
                visit.conversation.failure = error
                raise
        return history.marked(response.metadata, answer, prompt.after)
