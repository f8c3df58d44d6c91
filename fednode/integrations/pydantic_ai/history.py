"""Ties a message history to the log: each model response names the outcome that recorded it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, filterfalse
from operator import itemgetter, methodcaller
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse

from fednode.errors import AlreadyRecorded, InvalidInput, NotFound, Ungovernable
from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.sdk.client.client import Client, in_run
from fednode.sdk.run import keys
from fednode.sdk.run.results.restoring import RESULT_FIELD
from fednode.sdk.run.resume import FAILURES, MayRepeat, outcome_that_stands

# The fields of a paused tool's outcome: the refusal inside it, or that it asks for itself.
WAITS_FOR, ASKS = "waits_for", "asks"
_MARK = "fednode"
# How many of a run's newest nodes are read in turn, for a response that does not name its answer.
_READS = (16, 128, 2000)
# A model request that gave no answer has led to nothing.
_UNANSWERED = MayRepeat(if_unended=True, after=FAILURES)


def marked(metadata: Mapping[str, Any] | None, answer: Node, after: list[str]) -> dict[str, Any]:
    """A response's metadata. `after` are the newest answers that its request held."""
    return {**(metadata or {}), _MARK: {"answer": answer.ref, "after": after}}


def mark_of(response: ModelResponse) -> Mapping[str, Any] | None:
    mark = (response.metadata or {}).get(_MARK)
    is_mark = isinstance(mark, (dict, Mapping)) and isinstance(mark.get("answer"), str)
    return mark if is_mark else None


def newest_answers(marks: Sequence[Mapping[str, Any]]) -> list[str]:
    """Those from which no other descends, so a long history still has one."""
    covered = {*chain.from_iterable(map(methodcaller("get", "after", ()), marks))}
    answers = map(itemgetter("answer"), marks)
    return list(dict.fromkeys(filterfalse(covered.__contains__, answers)))


def last_response(messages: Sequence[ModelMessage]) -> ModelResponse | None:
    return next((one for one in reversed(messages) if isinstance(one, ModelResponse)), None)


def read_answer(client: Client, ref: str) -> Node:
    try:
        answer = client.get(ref)
    except (InvalidInput, NotFound):
        answer = None
    if answer is None or answer.header.core.outcome.step_kind != kinds.PROMPT:
        raise Ungovernable(
            "the history has a response that is not on this peer's record, so its labels are "
            "unknown",
            remedy=f"To use it without them, delete {_MARK!r} from each response's `metadata`.",
        )
    return answer


def answer_behind(client: Client, lineage: str, response: ModelResponse) -> Node:
    """For a response whose calls are to run. A UI adapter drops the mark, so it is searched for."""
    if (mark := mark_of(response)) and mark["answer"]:
        found: Iterable[Node] = [read_answer(client, mark["answer"])]
    else:
        ids = [call.tool_call_id for call in response.tool_calls]
        found = (one for one in _answers_newest_first(client, lineage) if calls_in(one) == ids)
    for answer in found:
        if answer.lineage == lineage:
            return answer
    raise Ungovernable(
        f"{lineage} has no model request that asked for the calls that this history waits on",
        remedy="Resume a history in the lineage that began it, and keep its `metadata`.",
    )


def calls_in(answer: Node) -> list[str]:
    parts = answer.fields.get(RESULT_FIELD)
    return [
        part["tool_call_id"]
        for part in (parts if isinstance(parts, list) else ())
        if part.get("part_kind") == "tool-call"
    ]


def ends_after(client: Client, answer: Node) -> list[str]:
    """How far the calls that it asked for have come."""
    calls = in_run(client, answer.lineage, children_of=answer.ref, kind=kinds.TOOL)
    return [call.outcome["ref"] if call.outcome else call.ref for call in calls]


def tries_after(client: Client, answer: Node) -> int:
    """How many requests have tried to follow it. Raises if one got through."""
    for tries in count():
        found = in_run(client, answer.lineage, key=keys.prompt_after(answer, tries))
        if not found:
            break
        if found[0].kind == kinds.PROMPT and outcome_that_stands(found[0], _UNANSWERED):
            raise AlreadyRecorded(
                f"this history was resumed before, and went on with {found[0].ref}",
                remedy="Resume the history of the latest pause.",
            )
    return tries


def _answers_newest_first(client: Client, lineage: str) -> Iterator[Node]:
    seen = set()
    for newest in _READS:
        for node in reversed(in_run(client, lineage, newest=newest)):
            if node.kind == kinds.PROMPT and node.outcome and node.ref not in seen:
                seen.add(node.ref)
                yield client.get(node.outcome["ref"])
