"""One `Runner.run` as steps.

The framework runs each hook and tool in a task of its own, so the conversation keeps the
position itself: a tool follows the answer that asked for it, and a prompt follows every tool.
After a hand-off, steps go in the delegation's lineage, and the final output is the reply.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from fednode.errors import AlreadyRecorded, FednodeError, InDoubt, Ungovernable, Unreachable
from fednode.graph import kinds
from fednode.graph.names import is_delegated
from fednode.graph.node import Declined, Node, Refused
from fednode.integrations.common.queues import working_in
from fednode.integrations.openai_agents import earlier_turns
from fednode.integrations.openai_agents.handoffs import HandOff, delegate_for
from fednode.integrations.openai_agents.paused_turn import RequestedCall, calls_in, turn_of
from fednode.sdk.client.answers import decline
from fednode.sdk.client.client import in_run
from fednode.sdk.concurrency import admitting, in_thread
from fednode.sdk.run import ambient, keys
from fednode.sdk.run.cursor import Position
from fednode.sdk.run.job import Job
from fednode.sdk.run.recorder import Options
from fednode.sdk.run.results.storing import output_result
from fednode.sdk.run.run import Run
from fednode.sdk.run.step import Step

T = TypeVar("T")
Hop = Callable[[Callable[[], T]], Awaitable[T]]


async def _recording(work: Callable[[], T]) -> T:
    """For the record of work that is done."""
    return await in_thread(work, shielded=True)


class Conversation:
    def __init__(self, run: Run) -> None:
        # It changes with each hand-off.
        self.run = run
        self._hand_offs: list[HandOff] = []
        self._at, self._report = run.cursor.branch()
        self._prompt: Step | None = None
        # The latest answer, and the calls that it asked for.
        self._answer: Node | None = None
        self._calls: Sequence[RequestedCall] = ()
        # How many prompts have tried to follow that answer.
        self._tries = 0
        # The ends of this turn's tools, by the place of their calls.
        self._ends: dict[int, tuple[str, ...]] = {}
        # The framework shows a tool's exceptions to the model, but this one must end the run.
        self.failure: FednodeError | None = None

    async def resume(
        self, calls: Sequence[RequestedCall], first_input: Any, answer: str | None
    ) -> None:
        """Takes up the turn in which a model asked for these calls."""
        turn = await in_thread(partial(turn_of, self.run, calls, first_input, answer))
        self.run._recorder.pass_over(turn.history)
        if not turn.hand_offs:
            self._act_as(turn.answer.actor)
        for order, history in turn.hand_offs:
            self._at = self._at._replace(last=(order.ref,))
            self._pass_control(order)
            self.run._recorder.pass_over(history)
        self._answer, self._calls, self._tries = turn.answer, calls, turn.tries
        self._at, self._ends = self._at._replace(last=(turn.answer.ref,)), turn.ends

    async def ask(
        self,
        name: str,
        fields: Mapping[str, Any],
        labels: Iterable[str],
        labels_by_tool: Mapping[str, Sequence[str]],
    ) -> None:
        after_answer = keys.prompt_after(self._answer, self._tries) if self._answer else None
        self._tries += 1

        def admit() -> Step:
            run, key, held = self.run, after_answer, {*labels}
            if after_answer is None:
                key = earlier_turns.key_after_reopening(run, name, fields)
                held |= earlier_turns.labels_from_other_runs(run, fields["input"], labels_by_tool)
            step = run.step(kinds.PROMPT, name, fields, labels=sorted(held), key=key)
            try:
                return step.__enter__()
            except Refused:
                if key is not None and after_answer is None:
                    run._recorder.forget(key)
                raise

        self._prompt = await self._advance(admit, admitting)

    async def answered(self, output: Any) -> Node | None:
        if (step := self._prompt) is None:
            return None
        self._prompt = None
        output_result(step, output)
        await self._advance(step.end, _recording)
        self._answer, self._calls, self._tries = step.outcome, calls_in(output), 0
        return self._answer

    async def admit_tool(
        self,
        call_id: str,
        name: str,
        fields: Mapping[str, Any],
        labels: Iterable[str],
        *,
        again: bool,
    ) -> Step:
        """Call it in the tool's own task. `again` is for an agent that paused inside the step."""
        self.check()
        answer, place = self._asked(call_id)
        # The same key in any process, so the call has one refusal and one effect.
        key = keys.call_in(answer, place)
        recorder = self.run._recorder
        proposal = recorder.proposal(
            kinds.TOOL, name, fields, None, Options(labels=labels, key=key)
        )
        step = (_Reentered if again else Step)(recorder, proposal)
        recorder.cursor.start_at(self._at._replace(last=(answer.ref,), replaying=False))
        try:
            await admitting(step.begin)
        except Refused:
            recorder.forget(key)
            raise
        self._tool_reached(call_id)
        return step

    async def decline(self, call_id: str, note: str | None) -> None:
        """Denies the call's refusal. One that only the framework held back has none."""
        answer, place = self._asked(call_id)
        client = self.run.client

        def deny() -> None:
            last, key = None, keys.call_in(answer, place)
            while found := in_run(client, answer.lineage, key=key):
                last, key = found[0], keys.next_attempt(found[0], key)
            if last is not None and last.header.core.refusal.approvable:
                decline(client, last, note)

        await _recording(deny)

    async def work(self, work: Callable[[], Awaitable[T]]) -> T:
        with working_in(self.run):
            return await work()

    async def end_tool(self, call_id: str, step: Step, error: BaseException | None) -> None:
        try:
            await in_thread(partial(step.end, error), shielded=True)
        except FednodeError as failure:
            self.failure = failure
            raise
        self._tool_reached(call_id)

    async def hand_off(
        self,
        name: str,
        to: str,
        fields: Mapping[str, Any],
        labels: Iterable[str],
        transfer: Callable[[], Awaitable[T]],
    ) -> T:
        """A delegation, which stays open until the conversation ends."""
        run = self.run
        actor = delegate_for(run.client, to)
        order = await self._advance(
            lambda: run.delegate(name, delegate=actor, fields=fields, labels=labels)
        )
        self._pass_control(order)
        try:
            with ambient.within(run):
                return await transfer()
        except Exception:
            await self._hand_back(Job.fail)
            raise

    async def finish(self, output: Any) -> None:
        self.check()
        while self._hand_offs:
            await self._hand_back(lambda job: job.reply(result=output))

    async def failed(self, error: Exception) -> None:
        """The runner ends in this error, and so do a model call under way and the hand-offs."""
        if (step := self._prompt) is not None:
            self._prompt = None
            with suppress(FednodeError):
                await self._advance(partial(step.end, error), _recording)
        # These say nothing of the work, which a resume may still finish.
        if not isinstance(error, AlreadyRecorded | InDoubt | Unreachable):
            with suppress(FednodeError):
                while self._hand_offs:
                    await self._hand_back(Job.fail)

    async def stopped(self) -> None:
        """A hand-off that is still open keeps no label from the caller."""
        # After an error here, the caller's next step tries again.
        with suppress(FednodeError):
            try:
                if self._hand_offs:
                    await _recording(self._leave_open)
            except Refused as refused:
                # Only a reply can now put the labels on record, so the runner cannot pause.
                self.failure = refused
                await self.failed(refused)

    def _leave_open(self) -> None:
        for hand_off in reversed(self._hand_offs):
            hand_off.leave_open()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    def _pass_control(self, order: Node) -> None:
        hand_off = HandOff(self.run, order, self._at)
        self._hand_offs.append(hand_off)
        self.run, self._at = hand_off.job, Position((order.ref,))

    async def _hand_back(self, answer: Callable[[Job], Node]) -> None:
        """Answers the latest hand-off."""
        hand_off = self._hand_offs[-1]
        reply = hand_off.job.replied or await self._move(partial(answer, hand_off.job))

        def receive() -> None:
            with suppress(Declined):
                hand_off.delegator.receive(reply)
            hand_off.release()
            self._hand_offs.pop()

        self.run, self._at = hand_off.delegator, hand_off.at
        await self._move(receive)

    def _tell_caller(self) -> None:
        """The caller's steps cannot follow those of a delegate."""
        self._report(self._hand_offs[0].at.last if self._hand_offs else self._reached())

    def _act_as(self, actor: str) -> None:
        # Under a delegation, only its delegate may act.
        if not is_delegated(self.run.lineage, self.run.client.partition):
            self.run = Run(self.run._recorder.acting_as(actor))

    def _asked(self, call_id: str) -> tuple[Node, int]:
        ids = [call.id for call in self._calls]
        if self._answer is None or call_id not in ids:
            raise Ungovernable(f"no recorded model call asked for the call {call_id!r:.60}")
        return self._answer, ids.index(call_id)

    def _tool_reached(self, call_id: str) -> None:
        self._ends[self._asked(call_id)[1]] = self.run.cursor.parents()
        self._tell_caller()

    def _reached(self) -> tuple[str, ...]:
        ends = (ref for _, end in sorted(self._ends.items()) for ref in end)
        return tuple(dict.fromkeys(ends)) or self._at.last

    async def _advance(self, work: Callable[[], T], hop: Hop[T] = in_thread) -> T:
        self.check()
        return await self._move(work, hop)

    async def _move(self, work: Callable[[], T], hop: Hop[T] = _recording) -> T:
        cursor, start = self.run.cursor, self._at._replace(last=self._reached())

        def apart() -> T:
            cursor.start_at(start)
            result = work()
            self._at, self._ends = cursor.get(), {}
            self._tell_caller()
            return result

        return await hop(lambda: Context().run(apart))


class _Reentered(Step):
    """Its lack of an outcome leaves no doubt: the agent inside paused, and now carries on."""

    def _admit(self) -> tuple[Node, str]:
        attempt = self._recorder.attempt(self._proposal, is_repeatable=True)
        self.outcome = attempt.decision.outcome
        return attempt.committed.node, attempt.call.reservation.stem
