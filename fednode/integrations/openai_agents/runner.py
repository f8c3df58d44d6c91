"""Wraps the framework's runner, for what no hook of an agent is told or may do.

That is the `RunConfig`, the `RunState`, the error that ends a run, a pause once a call is under
way, and an agent that a tool or a guardrail runs.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import agents.run
from agents import Agent, ItemHelpers, MaxTurnsExceeded, RunConfig, RunState
from agents.run import AgentRunner

from fednode.errors import Ungovernable
from fednode.integrations.common.background import note_caller
from fednode.integrations.common.queues import check_job, follow_queues, is_idle_worker
from fednode.integrations.common.threads import carrying, follow_threads
from fednode.integrations.common.ungoverned import OUTSIDE
from fednode.integrations.openai_agents import internals
from fednode.integrations.openai_agents.conversation import Conversation
from fednode.integrations.openai_agents.paused_turn import calls_in
from fednode.sdk.run.run import Run

Adopt = Callable[[Agent[Any]], Agent[Any]]


class Visit:
    """One use of the runner."""

    def __init__(self, config: Any, given: Any, adopt: Adopt | None) -> None:
        self.config: RunConfig = internals.run_config(config)
        # Governs an agent that is run from inside this one.
        self.adopt = adopt
        self._conversation: Conversation | None = None
        self._lock = asyncio.Lock()
        self._first_input: list[Any] = []
        self._last_output: list[Any] = []
        self._answer: str | None = None
        if adopt is not None and isinstance(given, RunState):
            _, first_input, self._last_output = internals.parts_of(given)
            self._first_input = ItemHelpers.input_to_new_input_list(first_input)
            self._answer = internals.answer_in(given)
        # Why there is no conversation. The framework would show it to the model, and go on.
        self._failure: Exception | None = None

    async def conversation(
        self,
        run: Callable[[], Run],
        as_output: Callable[[Run, Any], Any],
        as_input: Callable[[Run, Any], Any],
    ) -> Conversation:
        """`as_output` and `as_input` give the framework's items as the log holds them."""
        async with self._lock:
            self.check()
            if self._conversation is None:
                try:
                    conversation = Conversation(run())
                    if calls := calls_in(as_output(conversation.run, self._last_output)):
                        first_input = as_input(conversation.run, self._first_input)
                        await conversation.resume(calls, first_input, self._answer)
                except Exception as error:
                    self._failure = error
                    raise
                self._conversation = conversation
            return self._conversation

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._conversation is not None:
            self._conversation.check()

    @asynccontextmanager
    async def ending(self) -> AsyncIterator[None]:
        _OPEN.append(self)
        try:
            yield
        except Exception as error:
            await self.failed(error)
            raise
        finally:
            _OPEN.remove(self)
            if self._conversation is not None:
                await self._conversation.stopped()
        self.check()

    async def failed(self, error: Exception) -> None:
        if self._conversation is not None:
            await self._conversation.failed(error)


_VISIT: ContextVar[Visit | None] = ContextVar("fednode_visit", default=None)
IN_TOOL = ContextVar("fednode_in_tool", default=False)
# Those that are running, in any thread.
_OPEN: list[Visit] = []


def current_visit() -> Visit:
    if (visit := _VISIT.get()) is None:
        raise Ungovernable(
            "a governed agent was used outside the framework's runner",
            remedy="Use `Runner.run`, `run_sync` or `run_streamed`.",
        )
    return visit


def govern_inner_runs(adopt: Adopt) -> None:
    """For a governed agent that an ungoverned one has handed off to."""
    if (visit := _VISIT.get()) is not None and visit.adopt is None:
        visit.adopt = adopt


def _adopter(agent: Any) -> Adopt | None:
    return getattr(agent, "_fednode_adopt", None)


def _prepare(agent: Agent[Any], given: Any, config: Any) -> tuple[Agent[Any], Visit]:
    outer = _VISIT.get()
    if outer is not None or _adopter(agent) is None:
        check_job(repr(agent.name))
    adopt = _adopter(agent) or (outer.adopt if outer else None)
    if isinstance(given, RunState):
        # The runner goes on with the state's agent, whichever it is passed.
        current = internals.parts_of(given)[0]
        if adopt is not None and _adopter(current) is None:
            raise Ungovernable(
                "the state has an agent that is not governed",
                remedy="Pass the governed agent to `RunState.from_string` or `from_json`.",
            )
        adopt = _adopter(current)
    elif adopt is not None:
        agent = adopt(agent)
    if adopt is not None and outer is None:
        note_caller()
    may_serve_one = any(one.adopt for one in list(_OPEN)) or is_idle_worker()
    if adopt is None and may_serve_one and not OUTSIDE.get():
        # Such as a worker that reads a queue, which any tool may have filled.
        raise Ungovernable(
            f"{agent.name!r} was run in a thread or task that may be working for a governed agent",
            remedy="If it works for none, put `@ungoverned()` on its handler or "
            "`with ungoverned():` around the call, after "
            "`from fednode.integrations.openai_agents import ungoverned`. If it works for a tool, "
            "have the tool submit it to a ThreadPoolExecutor, "
            "or hand over `fednode.carry(function)`.",
        )
    return agent, Visit(config, given, adopt)


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    visit = _VISIT.get()
    return carrying(function, _VISIT, IN_TOOL) if visit and visit.adopt else function


@cache
def install() -> None:
    run, run_streamed = AgentRunner.run, AgentRunner.run_streamed
    start_streaming = vars(agents.run)["start_streaming"]

    @wraps(run)
    async def governed_run(self: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
        agent, visit = _prepare(starting_agent, input, options.get("run_config"))
        token = _VISIT.set(visit)
        try:
            async with visit.ending():
                return await run(self, agent, input, **options)
        finally:
            _VISIT.reset(token)

    @wraps(run_streamed)
    def governed_stream(self: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
        agent, visit = _prepare(starting_agent, input, options.get("run_config"))
        token = _VISIT.set(visit)
        try:
            return run_streamed(self, agent, input, **options)
        finally:
            _VISIT.reset(token)

    @wraps(start_streaming)
    async def governed_loop(*args: Any, **kwargs: Any) -> None:
        async with current_visit().ending():
            await start_streaming(*args, **kwargs)
            # The loop ends quietly here, and it is the stream that raises.
            result = kwargs["streamed_result"]
            if result.max_turns is not None and result.current_turn > result.max_turns:
                await current_visit().failed(MaxTurnsExceeded("Max turns exceeded"))

    internals.install()
    follow_threads(_carried)
    follow_queues()
    for owner, name, wrapper in (
        (AgentRunner, "run", governed_run),
        (AgentRunner, "run_streamed", governed_stream),
        (agents.run, "start_streaming", governed_loop),
    ):
        setattr(owner, name, wrapper)
