"""Which runs have fed the queues that a thread or a task has read.

A worker may take its job long after the step that queued it has ended, or may have been started
by another run. Nothing shows when it has finished one job, so it stays that queue's reader.
"""

from __future__ import annotations

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial, update_wrapper, wraps
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

from fednode.errors import Ungovernable
from fednode.integrations.common.background import (
    follow_background,
    may_have_been_left_a_job,
    note_step_ended,
)
from fednode.integrations.common.threads import entering, follow_threads
from fednode.integrations.common.ungoverned import OUTSIDE
from fednode.sdk.run import ambient
from fednode.sdk.run.run import Run

_FEEDERS = "_fednode_feeders"
_QUEUE_MODULES = frozenset({"queue", "asyncio.queues", __name__})
_FRAMEWORKS = frozenset({"agents", "langchain_core", "langgraph", "pydantic_ai"})
# Their queues hold a stream for its caller, or connections. None holds a job.
_PLUMBING = _FRAMEWORKS | {"asyncpg", "fednode", "redis", "sqlalchemy", "urllib3"}
_HANDING_OVER = frozenset({"asyncio", "concurrent", "fednode"})
_MOST_AWAITED = 64


@dataclass
class _WorkingStep:
    has_ended: bool = False


class _Work(NamedTuple):
    run: str | None = None
    fed_by: frozenset[str] = frozenset()
    # The feeders of each queue whose `get` was not seen to end here. They may still grow.
    awaited: tuple[set[str], ...] = ()
    # The main thread goes on to other things, such as the next test, once this call has returned.
    main_call: FrameType | None = None
    step: _WorkingStep | None = None
    # In a thread that the step started, as opposed to a job from `carry`.
    is_started: bool = False

    @property
    def runs(self) -> frozenset[str]:
        # Two are enough to show that one of them is another run.
        return frozenset(sorted(self.fed_by.union(*self.awaited))[:2])


_NO_WORK = _Work()
_WORK = ContextVar("fednode_work", default=_NO_WORK)


@contextmanager
def working_in(run: Run) -> Iterator[None]:
    step = _WorkingStep()
    token = _WORK.set(_Work(run.lineage, step=step))
    guard = ambient.GUARD.set((run, check_job))
    try:
        with ambient.within(run):
            yield
    finally:
        step.has_ended = True
        note_step_ended(run.lineage)
        ambient.GUARD.reset(guard)
        _WORK.reset(token)


def _work() -> _Work:
    work = _WORK.get()
    if work.main_call is None or work.main_call in (
        frame for frame, _ in walk_stack(inspect.currentframe())
    ):
        return work
    return work._replace(fed_by=frozenset(), awaited=(), main_call=None)


def may_serve_another_run() -> bool:
    work = _work()
    is_left_behind = work.is_started and work.step is not None and work.step.has_ended
    if is_left_behind and may_have_been_left_a_job(work.run):
        return True
    return bool(work.runs - {work.run}) and not (work.run is None and OUTSIDE.get())


def is_idle_worker() -> bool:
    """A background thread that may have been left a job, and that works for no running step."""
    step = _WORK.get().step
    return (step is None or step.has_ended) and may_have_been_left_a_job()


def check_job(name: str) -> None:
    """For a call that is about to be judged in this context's run, or in none."""
    if may_serve_another_run():
        raise Ungovernable(
            f"{name} was called by the reader of a queue that a governed step has fed, "
            "or by a thread that outlived its step",
            remedy="In that step, put `fednode.carry(function)` on the queue, so that the job is "
            "judged there. If the queue has no jobs, read it inside `with ungoverned():`.",
        )


@cache
def follow_queues() -> None:
    follow_threads(_carried)
    follow_background()
    # Private, since a worker may be waiting in `get` already.
    for kind in (queue.Queue, queue.LifoQueue, queue.PriorityQueue):
        _before(kind, "_get", _read)
    get = queue.Queue.get

    @wraps(get)
    def noted_get(channel: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return get(channel, *args, **kwargs)
        finally:
            _read(channel)

    queue.Queue.get = _Get(noted_get)  # type: ignore[method-assign, assignment]
    _before(queue.Queue, "put", _feed)
    asyncio.Queue.get = _Get(asyncio.Queue.get)  # type: ignore[method-assign, assignment]
    _before(asyncio.Queue, "get_nowait", _read)
    _before(asyncio.Queue, "put_nowait", _feed)


class _Get:
    """Notes who looks `get` up, since `to_thread` or `wait_for` may run it somewhere else."""

    def __init__(self, method: Any) -> None:
        self._method = method
        update_wrapper(self, method)  # type: ignore[arg-type]

    def __get__(self, channel: object, kind: type | None = None) -> Any:
        if channel is not None:
            _read(channel, has_ended=False)
        return self._method.__get__(channel, kind)


def _before(kind: type, name: str, note: Callable[[Any], None]) -> None:
    method = getattr(kind, name)

    @wraps(method)
    def noted(channel: Any, *args: Any, **kwargs: Any) -> Any:
        note(channel)
        return method(channel, *args, **kwargs)

    setattr(kind, name, noted)


def _feeders(channel: object) -> set[str]:
    feeders: set[str] = vars(channel).setdefault(_FEEDERS, set())
    return feeders


def _feed(channel: object) -> None:
    work = _work()
    if work is not _NO_WORK and len(feeders := _feeders(channel)) < 2:
        feeders.update(work.runs, [work.run] if work.run else [])


def _read(channel: object, has_ended: bool = True) -> None:
    work, feeders = _work(), _feeders(channel)
    awaited = [one for one in work.awaited if one is not feeders]
    is_known = len(awaited) < len(work.awaited)
    if not is_known and ((has_ended and feeders <= work.fed_by) or not _is_worker(work)):
        return
    if not has_ended:
        awaited.append(feeders)
    runs = work._replace(fed_by=work.fed_by | feeders).runs
    main_call = work.main_call or _main_call()
    _WORK.set(
        work._replace(fed_by=runs, awaited=tuple(awaited[-_MOST_AWAITED:]), main_call=main_call)
    )


def _main_call() -> FrameType | None:
    """The outermost call of the reader's own package, if it runs in the main thread and no task."""
    if threading.current_thread() is not threading.main_thread():
        return None
    stack = [(_module_of(frame), frame) for frame, _ in walk_stack(inspect.currentframe())]
    if any(module == "asyncio.events" for module, _ in stack):
        return None
    reader = next(_calling_packages(), None)
    return next((one for name, one in stack[::-1] if name.partition(".")[0] == reader), None)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_worker(work: _Work) -> bool:
    callers = _calling_packages()
    if OUTSIDE.get() or next(callers, None) in _PLUMBING:
        return False
    # What the framework itself calls is the step's own code, and no worker.
    return work.run is None or _FRAMEWORKS.isdisjoint(callers)


def _calling_packages() -> Iterator[str]:
    """From the queue's reader down to where its thread or task began."""
    frame = inspect.currentframe()
    while frame and (module := _module_of(frame)) != "asyncio.events":
        if frame.f_code is _for_agents.__code__:
            yield "agents"
        elif module not in _QUEUE_MODULES:
            yield module.partition(".")[0]
        frame = frame.f_back


def _for_agents(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """That framework runs a sync tool in a pool, with no frame of its own below it."""
    return function(*args, **kwargs)


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    work = _work()._replace(main_call=None, is_started=True)
    if work.run is None and not work.runs:
        return function
    if next((one for one in _calling_packages() if one not in _HANDING_OVER), None) == "agents":
        function = partial(_for_agents, function)
    guard = ambient.GUARD.get()
    return entering(function, lambda: (_WORK.set(work), ambient.GUARD.set(guard)))
