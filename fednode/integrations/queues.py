"""Which runs have fed the queues that a thread or a task has read.

A worker may take its job long after the step that queued it has ended, or may have been started
by another run. Nothing shows when it has finished one job, so it stays that queue's reader.
"""

from __future__ import annotations

import asyncio
import inspect
import queue
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, NamedTuple

from fednode.errors import Ungovernable
from fednode.integrations.following import entering, follow_threads
from fednode.integrations.outside import OUTSIDE
from fednode.sdk import ambient
from fednode.sdk.run import Run

_FEEDERS = "_fednode_feeders"
_QUEUE_MODULES = frozenset({"queue", "asyncio.queues", __name__})
_FRAMEWORKS = frozenset({"agents", "langchain_core", "langgraph"})
# Their queues hold a stream for its caller, or connections. None holds a job.
_PLUMBING = _FRAMEWORKS | {"asyncpg", "fednode", "redis", "sqlalchemy", "urllib3"}


class _Work(NamedTuple):
    run: str | None = None
    fed_by: frozenset[str] = frozenset()
    # The feeders of the queue that was read last, which may grow while the reader waits.
    reading: Iterable[str] = ()

    @property
    def runs(self) -> frozenset[str]:
        # Two are enough to show that one of them is another run.
        return frozenset(sorted(self.fed_by.union(self.reading))[:2])


_NO_WORK = _Work()
_WORK = ContextVar("fednode_work", default=_NO_WORK)


@contextmanager
def working_in(run: Run) -> Iterator[None]:
    token = _WORK.set(_Work(run.lineage))
    guard = ambient.GUARD.set((run, check_job))
    try:
        with ambient.within(run):
            yield
    finally:
        ambient.GUARD.reset(guard)
        _WORK.reset(token)


def may_serve_another_run() -> bool:
    work = _WORK.get()
    return bool(work.runs - {work.run}) and not (work.run is None and OUTSIDE.get())


def check_job(name: str) -> None:
    """For a call that is about to be judged in this context's run, or in none."""
    if may_serve_another_run():
        raise Ungovernable(
            f"{name} was called by the reader of a queue that a governed step has fed",
            remedy="In that step, put `fednode.carry(function)` on the queue, so that the job is "
            "judged there. If the queue holds no jobs, read it inside `with ungoverned():`.",
        )


@cache
def follow_queues() -> None:
    follow_threads(_carried)
    # Private, since a worker may be waiting in `get` already.
    for kind in (queue.Queue, queue.LifoQueue, queue.PriorityQueue):
        _before(kind, "_get", _read)
    _before(queue.Queue, "get", _read)
    _before(queue.Queue, "put", _feed)
    # `wait_for` may run the body of `get` in another task.
    _before(asyncio.Queue, "get", _read)
    _before(asyncio.Queue, "get_nowait", _read)
    _before(asyncio.Queue, "put_nowait", _feed)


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
    work = _WORK.get()
    if work is not _NO_WORK and len(feeders := _feeders(channel)) < 2:
        feeders.update(work.runs, [work.run] if work.run else [])


def _read(channel: object) -> None:
    work, feeders = _WORK.get(), _feeders(channel)
    if feeders is work.reading or OUTSIDE.get():
        return
    callers = _calling_packages()
    if next(callers, None) in _PLUMBING:
        return
    # What the framework itself calls is the step's own code, and no worker.
    if work.run is None or _FRAMEWORKS.isdisjoint(callers):
        _WORK.set(work._replace(fed_by=work.runs, reading=feeders))


def _calling_packages() -> Iterator[str]:
    """From the queue's reader down to where its thread or task began."""
    frame = inspect.currentframe()
    while frame and (module := str(frame.f_globals.get("__name__"))) != "asyncio.events":
        if module not in _QUEUE_MODULES:
            yield module.partition(".")[0]
        frame = frame.f_back


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    work = _WORK.get()
    if work.run is None and not work.runs:
        return function
    guard = ambient.GUARD.get()
    return entering(function, lambda: (_WORK.set(work), ambient.GUARD.set(guard)))
