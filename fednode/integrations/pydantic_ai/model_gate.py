"""The gate before each request that a model is sent."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from fednode.errors import Ungovernable
from fednode.graph.node import Node
from fednode.integrations.pydantic_ai import calls, history, hosted
from fednode.integrations.pydantic_ai.conversation import AgentConversation, Prompt
from fednode.integrations.pydantic_ai.messages import response_in
from fednode.integrations.pydantic_ai.visit import VISIT, AgentVisit
from fednode.sdk.run import ambient
from fednode.sdk.run.ambient import having
from fednode.sdk.run.run import Run

Send = Callable[..., Any]


@dataclass
class _Admission:
    """It lets one request through the next gate, if that is still what was judged."""

    visit: AgentVisit
    # None once it is used.
    judged: object


# The model request that the calling code is inside.
_SENDING: ContextVar[_Admission | None] = ContextVar("fednode_pydantic_sending", default=None)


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


def is_sending(visit: AgentVisit) -> bool:
    return (admission := _SENDING.get()) is not None and admission.visit is visit


async def refuse_batch(*_: Any, **__: Any) -> NoReturn:
    raise Ungovernable(
        "a batched request has no gate",
        remedy="Remove `BatchModelRequests` from the agent, or make each request by itself.",
    )


class ModelGate(WrapperModel):
    """For the requests that make up an agent's conversation."""

    batch_encode = refuse_batch

    def __init__(self, wrapped: Model, visit: AgentVisit, is_aside: bool) -> None:
        super().__init__(wrapped)
        self._gate = RequestGate(wrapped, visit, is_aside=is_aside)

    async def request(self, *args: Any, **options: Any) -> Any:
        return await self._through("request")(*args, **options)

    def request_stream(self, *args: Any, **options: Any) -> AbstractAsyncContextManager[Any]:  # type: ignore[override]
        return self._through("request_stream")(*args, **options)  # type: ignore[no-any-return]

    async def count_tokens(self, *args: Any, **options: Any) -> Any:
        return await self._through("count_tokens")(*args, **options)

    async def compact_messages(self, *args: Any, **options: Any) -> Any:
        return await self._through("compact_messages")(*args, **options)

    def _through(self, method: str) -> Send:
        send: Send = getattr(self.wrapped, method)
        call = calls.ADMITTED.get()
        if call is not None and call.visit is self._gate.visit:
            # A tool asks the run's model, which is no turn. The model's own class has a gate.
            return send
        return partial(getattr(self._gate, method), send)


@dataclass
class RequestGate:
    """Each method takes the model's own, and then its arguments."""

    model: Model
    visit: AgentVisit
    is_aside: bool = False
    # For a request that is none of the agent's own: it gives the run in which that is judged.
    beside: Callable[[], Run] | None = None

    async def request(
        self,
        send: Send,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        asked = messages, model_settings, model_request_parameters
        async with self._asking(*asked) as (prompt, inside):
            if prompt is not None and prompt.step.outcome is not None:
                return self._recorded(prompt, prompt.step.outcome)
            with inside:
                response: ModelResponse = await send(*asked)
        if prompt is not None:
            # A model may hand out one object many times.
            response = copy.copy(response)
            response.metadata = await self._answered(prompt, response)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        send: Send,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        *rest: Any,
        **options: Any,
    ) -> AsyncIterator[StreamedResponse]:
        asked = messages, model_settings, model_request_parameters
        left: GeneratorExit | None = None
        async with self._asking(*asked) as (prompt, inside), AsyncExitStack() as opened:
            if prompt is not None and prompt.step.outcome is not None:
                response = self._recorded(prompt, prompt.step.outcome)
                yield CompletedStreamedResponse(
                    response, model_request_parameters=asked[2], replay_events=True
                )
                return
            with inside:
                stream = await opened.enter_async_context(send(*asked, *rest, **options))
            try:
                yield stream
            except GeneratorExit as error:
                # The reader has had enough, and the answer is what came until then.
                left = error
        if prompt is not None:
            stream.metadata = await self._answered(prompt, stream.get())
        if left is not None:
            raise left

    async def count_tokens(
        self,
        send: Send,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        """It sends the provider the whole request."""
        asked = messages, model_settings, model_request_parameters
        async with self._asking(*asked, has_answer=False) as (prompt, inside):
            with inside:
                usage: RequestUsage = await send(*asked)
        if prompt is not None:
            await prompt.conversation.answered(prompt, {"input_tokens": usage.input_tokens}, None)
        return usage

    async def compact_messages(
        self, send: Send, request_context: ModelRequestContext, **options: Any
    ) -> ModelResponse:
        sent = request_context
        asked = sent.messages, sent.model_settings, sent.model_request_parameters
        async with self._asking(*asked, has_answer=False) as (prompt, inside):
            with inside:
                response: ModelResponse = await send(sent, **options)
        if prompt is not None:
            parts = self.visit.transcriber().parts(response)
            answer = await prompt.conversation.answered(prompt, parts, None)
            response.metadata = history.marked(response.metadata, answer, prompt.after)
        return response

    @asynccontextmanager
    async def _asking(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        *,
        has_answer: bool = True,
    ) -> AsyncIterator[tuple[Prompt | None, AbstractContextManager[None]]]:
        """Gives its step, unless an outer gate has that, and the block in which to send it.

        It records a failure. An answer is for the caller to record.
        """
        visit, model = self.visit, self.model.model_name
        without_gate = hosted.without_gate(self.model, settings, parameters)
        visit.terms.check_allowed(without_gate)
        instructions = "\n\n".join(part.content for part in parameters.instruction_parts or ())
        said, after, unrecorded = visit.transcriber().transcript(messages)
        fields = {"model": model, "instructions": instructions or None, "messages": said}
        # Read again at the model's own class, since a wrapper or another task may have changed it.
        admission, outer = _Admission(visit, (fields, set(without_gate))), _SENDING.get()
        if self.beside is not None and outer is not None and outer == admission:
            outer.judged = None
            yield None, having(_SENDING, admission)
            return
        # These tools have no step, so their labels go on each request that may use their results.
        stepless = (*without_gate, *visit.supplied, *unrecorded)
        labels = visit.terms.labels_of(visit.name, model, *stepless)
        conversation = visit.conversation
        conversation.check()
        if self.beside is not None:
            call = calls.ADMITTED.get() if has_answer and not is_sending(visit) else None
            stem = call.next_stem(visit.name) if call else None
            conversation = AgentConversation(self.beside(), stem)
            is_aside = call is None
        else:
            is_aside = self.is_aside or not has_answer
        prompt = await conversation.ask(visit.name, fields, labels, after, is_aside=is_aside)

        @contextmanager
        def inside() -> Iterator[None]:
            with (
                conversation.run.cursor.apart(prompt.inside),
                ambient.among((*ambient.enclosing(), conversation.run)),
                having(_SENDING, admission),
                having(VISIT, visit),
            ):
                yield

        try:
            yield prompt, inside()
        except BaseException as error:
            if prompt.step.outcome is None:
                await conversation.end_prompt(prompt, error)
            raise

    def _recorded(self, prompt: Prompt, answer: Node) -> ModelResponse:
        response = response_in(answer, self.model.model_name)
        response.metadata = history.marked(None, answer, prompt.after)
        prompt.conversation.follow(answer, [call.tool_call_id for call in response.tool_calls])
        return response

    async def _answered(self, prompt: Prompt, response: ModelResponse) -> dict[str, Any]:
        """Gives the response's new metadata."""
        visit, asked = self.visit, [call.tool_call_id for call in response.tool_calls]
        answer = await prompt.conversation.answered(
            prompt, visit.transcriber().parts(response), None if self.is_aside else asked
        )
        if not visit.terms.ungated:
            try:
                visit.terms.check_allowed(hosted.run_by_provider(response))
            except Ungovernable as error:
                visit.conversation.failure = error
                raise
        return history.marked(response.metadata, answer, prompt.after)
