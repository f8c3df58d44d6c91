"""Lets an integration follow its work into a new thread or a pool, which get no context."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache, wraps
from types import MethodType
from typing import Any

from fednode.sdk.run import ambient

# Called where the work is handed over. It returns what the other thread is to run.
Carrier = Callable[[Callable[..., Any]], Callable[..., Any]]

_SUBMITTING = ContextVar("fednode_submitting", default=False)


def entering(function: Callable[..., Any], enter: Callable[[], object]) -> Callable[..., Any]:
    def inside(*args: Any, **kwargs: Any) -> Any:
        enter()
        return function(*args, **kwargs)

    # A copy, so that a pool's thread keeps nothing for its next task.
    return lambda *args, **kwargs: copy_context().run(inside, *args, **kwargs)


def carrying(function: Callable[..., Any], *variables: ContextVar[Any]) -> Callable[..., Any]:
    """In any thread it has these variables as they are here, and this place in the run."""
    values = [(variable, variable.get()) for variable in variables]
    places = [(run, run.cursor.gathered()) for run in ambient.enclosing()[-1:]]

    def enter() -> None:
        for variable, value in values:
            variable.set(value)
        for run, position in places:
            ambient.adopt(run)
            run.cursor.start_at(position)

    return entering(function, enter)


def _as_run(thread: threading.Thread, carried: Callable[[], Any]) -> MethodType:
    """A method, since Sentry's SDK wraps `start` too and passes the thread to what it finds."""

    def run(thread: threading.Thread) -> None:
        try:
            carried()
        finally:
            # A cycle, which would keep all that the thread holds.
            vars(thread).pop("run", None)

    return MethodType(run, thread)


@cache
def follow_threads(carrier: Carrier) -> None:
    start = threading.Thread.start
    submit: Any = ThreadPoolExecutor.submit

    @wraps(start)
    def start_inside(thread: threading.Thread) -> None:
        run = thread.run
        # A thread that a pool starts will also serve others.
        if not _SUBMITTING.get() and (carried := carrier(run)) is not run:
            vars(thread)["run"] = _as_run(thread, carried)
        start(thread)

    @wraps(submit)
    def submit_inside(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        function, token = carrier(function), _SUBMITTING.set(True)
        try:
            return submit(pool, function, *args, **kwargs)
        finally:
            _SUBMITTING.reset(token)

    threading.Thread.start = start_inside  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_inside  # type: ignore[method-assign, assignment]
