"""Admitted calls that outlive their first response: the server asked for input, or made a task."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import trio

from fednode.graph.fields.json_forms import to_text
from fednode.graph.node import Node
from fednode.integrations.proxy.calls import (
    ANSWERS,
    STATE,
    CallEnding,
    GovernedCall,
    ending_of,
    failed,
)
from fednode.integrations.proxy.gate import Gate, Recording
from fednode.integrations.proxy.messages import GET_TASK, Message, object_in

# After so long, the repeat of a call with its answers is judged as a new call.
_ANSWER_SECONDS = 900.0
_MOST_OPEN = 10_000
_UNANSWERED = failed("InputRequired", "the server asked for input, and got none", "interrupted")


@dataclass(eq=False)
class Admitted:
    step: Node
    answers: list[Any] = field(default_factory=list)
    recording: Recording | None = None
    task: str | None = None


class OpenCalls:
    def __init__(self, gate: Gate, run: str) -> None:
        self._gate, self._run = gate, run
        # Oldest first: the repeat that each waits for, and until when.
        self._asking: dict[Admitted, tuple[str, float]] = {}
        self._tasks: dict[str, Admitted] = {}

    def end(self, admitted: Admitted, ending: CallEnding) -> Recording:
        if admitted.task is not None and self._tasks.get(admitted.task) is admitted:
            del self._tasks[admitted.task]
        if admitted.recording is None:
            answers = {ANSWERS: admitted.answers} if admitted.answers else {}
            fields = ending.fields | answers
            admitted.recording = self._gate.end(admitted.step, CallEnding(ending.status, fields))
        return admitted.recording

    def answered(
        self, admitted: Admitted, call: GovernedCall, response: Message
    ) -> Recording | None:
        """None if the call goes on."""
        result = object_in(response, "result")
        task = result if result.get("resultType") == "task" else object_in(result, "task")
        if result.get("resultType") == "input_required":
            until = trio.current_time() + _ANSWER_SECONDS
            self._asking[admitted] = _repeat_of(call, result.get(STATE)), until
            self._expire()
            return None
        if isinstance(task.get("taskId"), str) and not ending_of(response).fields:
            admitted.task, self._tasks[task["taskId"]] = task["taskId"], admitted
            if len(self._tasks) > _MOST_OPEN:
                del self._tasks[next(iter(self._tasks))]
            return self.told_of(task)
        return self.end(admitted, ending_of(response))

    def continued_by(self, call: GovernedCall) -> Admitted | None:
        """Each question lets one repeat through, with the same arguments and the server's state."""
        if not self._asking or not call.others.keys() & {ANSWERS, STATE}:
            return None
        self._expire()
        repeat = _repeat_of(call, call.others.get(STATE))
        admitted = next((one for one, (its, _) in self._asking.items() if its == repeat), None)
        if admitted is not None:
            del self._asking[admitted]
            admitted.answers += filter(None, [call.others.get(ANSWERS)])
        return admitted

    def task(self, id: object) -> Admitted | None:
        """Only until its outcome is under way. To fetch it again is a step of its own."""
        return self._tasks.get(id) if isinstance(id, str) else None

    def told_of(self, task: Message) -> Recording | None:
        """For anything that gives a task's status, and in the newer era its result."""
        admitted, status = self.task(task.get("taskId")), task.get("status")
        if task.keys() & {"result", "error"}:
            if admitted is not None:
                return self.end(admitted, ending_of(task))
            # Of a task from another run, or from before a restart. A rule must be able to label it.
            fields = {"taskId": task.get("taskId")}
            return self._gate.admit_and_end(self._run, GET_TASK, fields, ending_of(task))
        if admitted is not None and status in ("failed", "cancelled"):
            why = str(task.get("statusMessage") or f"the task's status is {status}")
            return self.end(admitted, failed(f"Task{status.title()}", why))
        return None

    def close(self) -> None:
        """A task may still be running, so its step stays in doubt."""
        while self._asking:
            self.end(self._asking.popitem()[0], _UNANSWERED)

    def _expire(self) -> None:
        for admitted, (_, until) in list(self._asking.items()):
            if until > trio.current_time() and len(self._asking) <= _MOST_OPEN:
                return
            del self._asking[admitted]
            self.end(admitted, _UNANSWERED)


def _repeat_of(call: GovernedCall, state: object) -> str:
    others = {name: value for name, value in call.others.items() if name not in (ANSWERS, STATE)}
    return to_text([call.method, call.subject, call.arguments, others, state], "", sort_keys=True)
