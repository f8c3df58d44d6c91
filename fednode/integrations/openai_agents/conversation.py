"""One `Runner.run` as steps.

The framework runs each hook and tool in a task of its own, so the conversation keeps the
position itself: a tool follows the answer that asked for it, and a prompt follows every tool.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.node import Declined, Node
from fednode.graph.refs import Ref
from fednode.integrations.plain import plain
from fednode.sdk import ambient
from fednode.sdk.awaiting import in_thread
from fednode.sdk.calls import output_result
from fednode.sdk.cursor import Position
from fednode.sdk.job import Job
from fednode.sdk.run import Run
from fednode.sdk.step import Step

T = TypeVar("T")


class Conversation:
    def __init__(self, run: Run) -> None:
        self.run = run
        # Where it began. `run` changes with each hand-off.
        self.lineage = run.lineage
        self._at, self._report = run.cursor.branch()
        # The ends of this turn's tools, in the order of their calls.
        self._tools: list[Position | None] = []
        self._prompt: Step | None = None
        # For each open hand-off: the run that made it, and that run's position.
        self._delegators: list[tuple[Run, Position]] = []
        # The framework shows a tool's exceptions to the model, but this one must end the run.
        self.failure: FednodeError | None = None

    async def ask(self, name: str, fields: Mapping[str, Any], labels: Iterable[str]) -> None:
        step = self.run.step(kinds.PROMPT, name, fields, labels=labels)
        await self._advance(step.__enter__)
        self._prompt = step

    async def answered(self, output: Any) -> None:
        if (step := self._prompt) is not None:
            self._prompt = None
            output_result(step, plain(output))
            await self._advance(step.end)

    async def use_tool(
        self,
        name: str,
        fields: Mapping[str, Any],
        labels: Iterable[str],
        work: Callable[[], Awaitable[T]],
    ) -> T:
        """Call it in the tool's own task."""
        run, tools, slot = self.run, self._tools, len(self._tools)
        tools.append(None)
        run.cursor.start_at(self._at)
        step = run.step(kinds.TOOL, name, fields, labels=labels)
        await step.__aenter__()
        try:
            try:
                with ambient.within(run):
                    result = await work()
                output_result(step, plain(result))
            except BaseException as error:
                await step.__aexit__(type(error), error, None)
                raise
            try:
                await step.__aexit__(None, None, None)
            except FednodeError as error:
                self.failure = error
                raise
        finally:
            tools[slot] = run.cursor.gathered()
        return result

    async def hand_off(
        self, name: str, to: str, fields: Mapping[str, Any], labels: Iterable[str]
    ) -> None:
        run = self.run
        order: Node = await self._advance(
            lambda: run.delegate(name, delegate=to, fields=fields, labels=labels)
        )
        self._delegators.append((run, self._at))
        self.run = Context().run(Job, run.client, Ref.parse(order.ref), to, None, "raise")
        self._at = Position((order.ref,))

    async def hand_back(self, output: Any = None, *, failed: bool = False) -> None:
        """Answers the latest hand-off."""
        job = self.run
        if isinstance(job, Job) and self._delegators:
            reply = await self._advance(
                job.fail if failed else lambda: job.reply(result=plain(output))
            )
            self.run, self._at = self._delegators.pop()

            def receive() -> None:
                with suppress(Declined):
                    self.run.receive(reply)

            await self._advance(receive)

    async def finish(self, output: Any = None, *, failed: bool = False) -> None:
        if self.failure is not None:
            raise self.failure
        while self._delegators:
            await self.hand_back(output, failed=failed)
        self._report(self._reached().last)

    def _reached(self) -> Position:
        ends = [end for end in self._tools if end is not None]
        if not ends:
            return self._at
        return self._at._replace(
            last=tuple(dict.fromkeys(ref for end in ends for ref in end.last)),
        )

    async def _advance(self, work: Callable[[], T]) -> T:
        if self.failure is not None:
            raise self.failure
        cursor, start = self.run.cursor, self._reached()

        def apart() -> tuple[T, Position]:
            cursor.start_at(start)
            return work(), cursor.get()

        result, self._at = await in_thread(lambda: Context().run(apart))
        self._tools = []
        return result
