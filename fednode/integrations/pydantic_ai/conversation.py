"""One run of an agent as steps.

The framework moves its work between tasks, so the conversation keeps the position itself: a call
follows the answer that asked for it, and a request follows every call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar, cast

import anyio
from pydantic_ai.messages import ModelResponse

from fednode.errors import FednodeError, InvalidInput
from fednode.graph import kinds
from fednode.graph.fields.values import encode_fields
from fednode.graph.names import is_delegated
from fednode.graph.node import Diverged, Node, Refused
from fednode.integrations.common.further_turns import attempts_under, key_of_turn
from fednode.integrations.pydantic_ai import history
from fednode.sdk.client import seen_secrets
from fednode.sdk.client.answers import decline
from fednode.sdk.concurrency import admitting, in_thread
from fednode.sdk.run import keys
from fednode.sdk.run.comparison import RecordedRun
from fednode.sdk.run.cursor import Position
from fednode.sdk.run.outcomes import describe, outcome_for, send_outcome
from fednode.sdk.run.results.restoring import RESULT_FIELD
from fednode.sdk.run.results.storing import output_result
from fednode.sdk.run.run import Run
from fednode.sdk.run.step import Step

T = TypeVar("T")


@dataclass
class Prompt:
    """A model request that is under way."""

    conversation: AgentConversation
    step: Step
    inside: Position
    # The newest answers among its messages.
    after: list[str]


class AgentConversation:
    def __init__(self, run: Run, stem: str | None) -> None:
        self.run = run
        # Inside a tool, the key of its first request. The tool starts from its top after a pause,
        # and its requests then get the recorded answers.
        self._stem = stem
        self._at, self._report = run.cursor.branch()
        self._lock = anyio.Lock()
        self._has_asked = False
        # The latest answer, the ids of its calls, and how many requests have tried to follow it.
        self._answer: Node | None = None
        self._calls: list[str] = []
        self._tries = 0
        # Where this turn's calls have come to, by their keys.
        self._ends: dict[str, tuple[str, ...]] = {}
        # The keys of this turn's calls that have run, or are running.
        self._taken: set[str] = set()
        # The answers that are among the ancestors.
        self._followed: set[str] = set()
        # A capability may hide an exception from the run, but this one must end it.
        self.failure: FednodeError | None = None

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    async def ask(
        self,
        name: str,
        fields: Mapping[str, Any],
        labels: Iterable[str],
        after: list[str],
        *,
        is_aside: bool = False,
    ) -> Prompt:
        """`after` are the newest answers among its messages.

        An aside, such as a count of tokens, does not move the conversation past its turn.
        """
        self.check()

        def admit() -> Prompt:
            brought = [ref for one in after for ref in self._bring_in(one)]
            self._at = self._at._replace(last=tuple(dict.fromkeys((*self._reached(), *brought))))
            self._ends = {}
            key = None
            if self._answer is not None and not is_aside:
                key = keys.prompt_after(self._answer, self._tries)
            elif self._stem is not None and not is_aside:
                key = keys.nth(self._stem, self._tries)
            elif is_aside:
                key = keys.random_stem()
            elif after:
                key = key_of_turn(self.run, self._at.last[-1], name, fields)
            self._tries += not is_aside
            self.run.cursor.start_at(self._at)
            step = self.run.step(kinds.PROMPT, name, fields, labels=labels, key=key)
            try:
                step.begin() if self._stem else step.__enter__()
            except Refused:
                if key is not None:
                    self.run._recorder.forget(key)
                raise
            self._has_asked = True
            self._move_to(step.parent_ref)
            return Prompt(self, step, self.run.cursor.get(), after)

        async with self._lock:
            with self._ending_on_failure():
                return await admitting(partial(Context().run, admit))

    async def answered(self, prompt: Prompt, result: Any, calls: list[str] | None) -> Node:
        """`calls` is None for an aside."""
        output_result(prompt.step, result)
        await self.end_prompt(prompt, None)
        answer = cast("Node", prompt.step.outcome)
        self.follow(answer, calls)
        return answer

    def follow(self, answer: Node, calls: list[str] | None) -> None:
        self._followed.add(answer.ref)
        if calls is not None:
            self._answer, self._calls, self._tries, self._taken = answer, calls, 0, set()

    async def end_prompt(self, prompt: Prompt, error: BaseException | None) -> None:
        def end() -> None:
            self.run.cursor.start_at(prompt.inside)
            prompt.step.end(error)
            self._move_to(prompt.step.parent_ref)

        await self.record(partial(Context().run, end))

    async def take_up(self, response: ModelResponse | None) -> None:
        """Before a response's calls run. It may be that of an earlier run of the agent."""
        async with self._lock:
            self.check()
            if not self._has_asked and response is not None:
                with self._ending_on_failure():
                    await in_thread(partial(self._resume, response))

    def place_of(self, call_id: str | None) -> int:
        """A hook may have added the call to the answer, and text has none."""
        if (call_id := call_id or "") not in self._calls:
            self._calls.append(call_id)
        return self._calls.index(call_id)

    def apart(self) -> AbstractContextManager[None]:
        """Around a call, which the framework may make in its caller's own task."""
        return self.run.cursor.apart(self._at)

    async def admit_call(self, place: int | None, step_for: Callable[[str], Step]) -> Step:
        """Inside `apart`. Its key is the same in any process, so it has one refusal and effect."""
        self.check()
        for key in self._keys_at(place):
            if key in self._taken:
                continue
            self._taken.add(key)
            step = step_for(key)
            try:
                await self.admit(step)
            except Diverged:
                # The arguments were edited at a pause. If the first ones never ran, these may.
                if await in_thread(partial(self._may_have_run, key)):
                    raise
                continue
            except Refused:
                self.run._recorder.forget(key)
                self._taken.discard(key)
                raise
            self.reached(step)
            return step
        raise AssertionError("the keys have no end")

    async def admit(self, step: Step) -> None:
        self.check()
        with self._ending_on_failure():
            await admitting(step.begin)

    def reached(self, step: Step, *, has_paused: bool = False) -> None:
        """For a step from `admit_call`."""
        key = step._proposal.key or ""
        self._ends[key] = self.run.cursor.parents()
        if has_paused:
            self._taken.discard(key)
        self._report(self._reached())

    async def deny(self, call_id: str, note: str | None, met: Refused | None) -> None:
        """`met` is its refusal in this process. One that only the framework held back has none."""

        def deny() -> None:
            last = met.refusal if met else self._last_attempt(call_id)
            if last is not None and (inner := self._paused_with(last).get(history.WAITS_FOR)):
                last = self.run.client.get(inner)
            if last is not None and last.header.core.refusal.approvable:
                decline(self.run.client, last, note)

        await self.record(deny)

    async def was_only_held_by_peer(self, call_id: str) -> bool:
        """The call has paused for the peer's approval, and never for one that the tool asked."""

        def look() -> bool:
            attempts = self._attempts(call_id)
            pauses = [self._paused_with(one) for one in attempts]
            if any(history.ASKS in one for one in pauses):
                return False
            return any(pauses) or any(one.kind == kinds.REFUSAL for one in attempts)

        with self._ending_on_failure():
            return await in_thread(look)

    async def supply(self, call_id: str, result: Any, error: Exception | None) -> bool:
        """Records the result of a call that ran elsewhere. False if it has no open step."""

        def supply() -> bool:
            step = self._last_attempt(call_id)
            if step is not None and step.kind == kinds.REFUSAL and error is None:
                raise Refused(step)
            if step is None or step.kind == kinds.REFUSAL or step.outcome:
                return False
            outcome = outcome_for(step, "failed" if error else "ok", actor=step.actor)
            fields = encode_fields(
                describe(error) if error else {RESULT_FIELD: result}, lenient=True
            )
            ref = send_outcome(self.run.client, outcome, fields).ref
            self._ends = {key: end for key, end in self._ends.items() if end != (step.ref,)}
            self._ends[ref] = (ref,)
            self._report(self._reached())
            return True

        return await self.record(supply)

    async def record(self, work: Callable[[], T]) -> T:
        """For the record of work that is done."""
        with self._ending_on_failure():
            return await in_thread(work, shielded=True)

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except FednodeError as error:
            if not isinstance(error, Refused | Diverged | InvalidInput):
                self.failure = error
            raise

    def _resume(self, response: ModelResponse) -> None:
        client, lineage = self.run.client, self.run.lineage
        answer = history.answer_behind(client, lineage, response)
        self._tries = history.tries_after(client, answer)
        self._answer, self._calls = answer, history.calls_in(answer)
        self._at = self._at._replace(last=(answer.ref,))
        self._ends = {ref: (ref,) for ref in history.ends_after(client, answer)}
        self._followed.add(answer.ref)
        self.run._recorder.pass_over(RecordedRun(client, lineage))
        # An approval is for its step's actor. Under a delegation, only its delegate may act.
        if not is_delegated(lineage, client.partition):
            self.run = Run(self.run._recorder.acting_as(answer.actor))
        self._has_asked = True

    def _bring_in(self, ref: str) -> list[str]:
        """The parents by which an answer in the history passes on its labels."""
        if ref in self._followed:
            return []
        client = self.run.client
        answer = history.read_answer(client, ref)
        self._followed.add(ref)
        if answer.lineage == self.run.lineage:
            self.run._recorder.pass_over(RecordedRun(client, answer.lineage))
            return [ref]
        seen_secrets.remember(self.run.lineage, seen_secrets.known_in(answer.lineage))
        return history.ends_after(client, answer) or [ref]

    def _keys_at(self, place: int | None) -> Iterator[str]:
        """One for each time that the call is made, as by a wrapper that retries it."""
        for number in count():
            if self._answer is None or place is None:
                yield keys.random_stem()
            else:
                first = keys.call_in(self._answer, place)
                yield keys.nth(first, number) if number else first

    def _may_have_run(self, key: str) -> bool:
        attempts = attempts_under(self.run.client, self.run.lineage, key)
        return not attempts or not (
            attempts[-1].kind == kinds.REFUSAL
            or (attempts[-1].outcome or {}).get("status") == "interrupted"
        )

    def _last_attempt(self, call_id: str) -> Node | None:
        return next(reversed(self._attempts(call_id)), None)

    def _attempts(self, call_id: str) -> list[Node]:
        attempts: list[Node] = []
        for key in self._keys_at(self.place_of(call_id)):
            if not (found := attempts_under(self.run.client, self.run.lineage, key)):
                break
            attempts += found
        return attempts

    def _paused_with(self, attempt: Node) -> Mapping[str, Any]:
        if attempt.outcome is None or attempt.outcome["status"] != "interrupted":
            return {}
        return self.run.client.get(attempt.outcome["ref"]).fields

    def _move_to(self, ref: str) -> None:
        self._at = self._at._replace(last=(ref,))
        if self._ends:
            # An output function ran on a part of the answer, and so does not descend from it.
            self._ends[""] = (ref,)
        self._report(self._reached())

    def _reached(self) -> tuple[str, ...]:
        ends = (ref for _, end in sorted(self._ends.items()) for ref in end)
        return tuple(dict.fromkeys(ends)) or self._at.last
