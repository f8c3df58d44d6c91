"""Keeps a thread that a node starts, or work that it gives to a pool, inside the node's step.

Python gives neither a context, so a call made there would meet no gate.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any

from fednode.errors import Ungovernable
from fednode.integrations.langgraph.work import RUNNING, Site, open_sites
from fednode.sdk import ambient

# This work is known to be done for no node.
_OUTSIDE = ContextVar("fednode_langgraph_outside", default=False)
# Marks a pool's thread while it works for the program. Such work often brings its own context.
_POOLED = threading.local()
REDUCING = ContextVar("fednode_langgraph_reducing", default=False)


@contextmanager
def ungoverned() -> Iterator[None]:
    """Says that this thread works for no governed node. Inside a node it changes nothing."""
    token = _OUTSIDE.set(True)
    try:
        yield
    finally:
        _OUTSIDE.reset(token)


def site_of_call(name: str, *, is_model: bool = False) -> Site | None:
    """Where a call of this tool or model belongs. It never guesses."""
    if REDUCING.get():
        raise Ungovernable(
            f"{name!r} was called in a reducer, where it can be no step",
            remedy="Make the call in a node, and return its result.",
        )
    site = RUNNING.get()
    is_outside = _OUTSIDE.get() or (is_model and _serves_program())
    if (site is not None and site.is_open) or (site is None and is_outside):
        return site
    # Such as a worker that reads a queue, which any node may have filled.
    for other in open_sites():
        if name in other.scope.settings.calls and not (site and site.shares_run_with(other)):
            raise Ungovernable(
                f"{name!r} was called in a thread or task that may be working for a governed node",
                remedy="Start it in the node, or have the node submit the call to a pool. "
                "If it works for no node, make the call inside `with ungoverned():`.",
            )
    return site


def _serves_program() -> bool:
    """A model is named for its class, so the program's own calls have the graph's names too."""
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        return True
    thread = threading.current_thread()
    # An ASGI server runs a handler that is not async in one of AnyIO's threads.
    is_servers = type(thread).__module__.startswith("anyio.")
    return thread is threading.main_thread() or is_servers or getattr(_POOLED, "for_program", False)


def _carried(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    run = ambient.current_run("a thread")
    position = run.cursor.gathered()

    def inside(*args: Any, **kwargs: Any) -> Any:
        RUNNING.set(site)
        ambient.adopt(run)
        run.cursor.start_at(position)
        return function(*args, **kwargs)

    # A copy, so that a pool's thread keeps nothing for its next task.
    return lambda *args, **kwargs: copy_context().run(inside, *args, **kwargs)


def _outside(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with ungoverned():
        return function(*args, **kwargs)


def _for_program(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _POOLED.for_program = True
    try:
        return function(*args, **kwargs)
    finally:
        _POOLED.for_program = False


def _reducing(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = REDUCING.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        REDUCING.reset(token)


@cache
def follow_threads() -> None:
    start = threading.Thread.start
    submit: Any = ThreadPoolExecutor.submit

    @wraps(start)
    def start_inside(thread: threading.Thread) -> None:
        if REDUCING.get():
            vars(thread)["run"] = partial(_reducing, thread.run)
        elif (site := RUNNING.get()) is not None:
            vars(thread)["run"] = _carried(thread.run, site)
        start(thread)

    @wraps(submit)
    def submit_inside(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if REDUCING.get():
            function = partial(_reducing, function)
        elif (site := RUNNING.get()) is not None:
            function = _carried(function, site)
        elif _OUTSIDE.get():
            function = partial(_outside, function)
        elif _serves_program():
            function = partial(_for_program, function)
        # A thread that the pool starts now will also serve others.
        token, reducing = RUNNING.set(None), REDUCING.set(False)
        try:
            return submit(pool, function, *args, **kwargs)
        finally:
            REDUCING.reset(reducing)
            RUNNING.reset(token)

    threading.Thread.start = start_inside  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_inside  # type: ignore[method-assign, assignment]
