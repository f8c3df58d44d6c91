"""What `interrupt()` asks a person, and the answers, as fields of outcomes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langgraph.errors import GraphInterrupt

from fednode.graph.node import Node
from fednode.integrations.langgraph.internals import Task
from fednode.integrations.langgraph.recording import masks
from fednode.sdk.client.client import Client

QUESTION_FIELD = "__question__"
# Which of its node's questions it is.
NUMBER_FIELD = "__question_number__"
ANSWERS_FIELD = "__answers__"


def without_answers(outcome: Node) -> Node:
    """The outcome with only what its step returned."""
    fields = [one for one in outcome.encoded_fields if one.name != ANSWERS_FIELD]
    erased = [name for name in outcome.erased if name != ANSWERS_FIELD]
    return Node(outcome.header, fields, erased=erased)


class Questions:
    def __init__(self, task: Task, client: Client) -> None:
        self._task = task
        self._client = client

    def asked(self, error: BaseException) -> dict[str, Any] | None:
        """None unless the error is a pause. A subgraph's question is in the subgraph's steps."""
        if not isinstance(error, GraphInterrupt):
            return None
        number, own = self._task.next_question()
        for one in error.args[0]:
            if one.id == own:
                return {QUESTION_FIELD: masks.result(one.value), NUMBER_FIELD: number}
        return {}

    def answered(self) -> dict[str, Any]:
        answers = self._task.answers
        return {ANSWERS_FIELD: masks.result(answers)} if answers else {}

    def skip(self, attempts: Sequence[Node]) -> None:
        """For a step that is answered from the log, and so does not ask again.

        LangGraph hands out answers by position, so the next question would get this step's.
        """
        for attempt in attempts:
            outcome = self._client.get(attempt).outcome
            if outcome is not None and outcome["status"] == "interrupted":
                number = self._client.get(outcome["ref"]).fields.get(NUMBER_FIELD)
                if number is not None:
                    self._task.skip_question(number)
