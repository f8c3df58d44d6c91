"""Messages as the log holds them: what was said, with no secret, and nothing that a clock gave."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import ModelAPIError
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelResponse,
    RetryPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from fednode.errors import StepFailed, Ungovernable
from fednode.graph.fields.json_forms import texts_in
from fednode.graph.node import Node
from fednode.integrations.common import call_values
from fednode.integrations.pydantic_ai import history, internals, secrets
from fednode.sdk.client import seen_secrets
from fednode.sdk.run.results.restoring import result_of

_SAID = ("part_kind", "tool_name", "tool_call_id", "args", "content", "outcome", "transcript")
_SECRET, _UNKNOWN = "<holds a secret>", "<may hold a secret>"


class Transcript(NamedTuple):
    """All that a request's gate needs of its history, from one reading."""

    messages: list[dict[str, Any]]
    newest_answers: list[str]
    # The tools that have a result in a part of the history which names no recorded answer.
    unrecorded_results: set[str]


class Transcriber:
    def __init__(
        self, lineage: str, known_tools: Collection[str], output: list[secrets.JsonSchema]
    ) -> None:
        """`output` are the schemas with secrets that a text of the model's may have to fit."""
        self._lineage = lineage
        self._known_tools = known_tools
        self._output = output

    def transcript(self, messages: Sequence[ModelMessage]) -> Transcript:
        said, marks, unrecorded, mark = [], [], set[str](), None
        for message in messages:
            said.append({"kind": message.kind, "parts": [*map(self._part, message.parts)]})
            if isinstance(message, ModelResponse):
                if mark := history.mark_of(message):
                    marks.append(mark)
            elif not mark:
                unrecorded.update(_tools_with_results(message))
        return Transcript(said, history.newest_answers(marks), unrecorded)

    def parts(self, message: ModelMessage) -> list[dict[str, Any]]:
        return [*map(self._part, message.parts)]

    def _part(self, part: Any) -> dict[str, Any]:
        is_talk = type(part) is UserPromptPart or (type(part) is TextPart and not self._output)
        if is_talk and type(part.content) is str:
            return {"part_kind": part.part_kind, "content": part.content}
        said = {name: value for name in _SAID if (value := getattr(part, name, None)) is not None}
        if isinstance(part, ToolCallPart):
            tool, arguments = internals.call_behind(part)
            if mask := self._mask_for(tool):
                self._remember(arguments, secrets.schemas_of(tool))
                said["args"] = mask
        elif isinstance(part, TextPart):
            if self._output:
                self._remember(part.content, self._output)
                said["content"] = _SECRET
        elif _asks_again(part):
            # A validation error quotes its input, however short.
            name = getattr(part, "tool_name", None)
            if mask := self._mask_for(name) if name else _SECRET if self._output else None:
                said["content"] = mask
        for name, value in said.items():
            if type(value) is not str:
                said[name] = call_values.result(_without_bytes(value))
        return said

    def _mask_for(self, tool: str) -> str | None:
        if secrets.schemas_of(tool):
            return _SECRET
        return None if tool in self._known_tools else _UNKNOWN

    def _remember(self, arguments: Any, schemas: list[secrets.JsonSchema]) -> None:
        """So that the SDK masks them wherever a text repeats them."""
        if found := secrets.spelt_in(arguments, schemas):
            seen_secrets.remember(self._lineage, texts_in(found))


def response_in(answer: Node, model: str) -> ModelResponse:
    """What a tool that starts again is given, so that its agent asks for the same calls."""
    try:
        parts = result_of(answer)
    except StepFailed as failure:
        if isinstance(failure, ModelAPIError):
            # A fallback reads attributes that the record's error does not have.
            raise ModelAPIError(model, failure.error) from None
        raise
    said = [part.get(name) for part in parts for name in ("args", "content")]
    if _SECRET not in said and _UNKNOWN not in said:
        with suppress(ValidationError):
            return TypeAdapter(ModelResponse).validate_python({"parts": parts, "model_name": model})
    raise Ungovernable(
        f"{answer.ref} is on record without its secrets or files, and cannot be repeated",
        remedy="Give the sub-agent the output type `DeferredToolRequests`, and have the tool "
        "keep its messages and resume it.",
    )


def _tools_with_results(request: ModelMessage) -> Iterator[str]:
    for part in request.parts:
        if isinstance(part, ToolReturnPart) and part.outcome != "denied":
            yield part.tool_name


def _asks_again(part: Any) -> bool:
    is_retry = isinstance(part, RetryPromptPart) or part.part_kind == "retry-feedback"
    return is_retry or getattr(part, "outcome", None) == "retried"


def _without_bytes(value: Any) -> Any:
    """Every request repeats the history's files, which would soon outgrow a step."""
    if isinstance(value, BinaryContent):
        return {"media_type": value.media_type, "sha256": hashlib.sha256(value.data).hexdigest()}
    return [_without_bytes(one) for one in value] if isinstance(value, list | tuple) else value
