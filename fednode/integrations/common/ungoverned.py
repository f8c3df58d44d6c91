"""`ungoverned`: how a program says that some code works for nothing that is governed."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast, overload

from fednode.errors import InvalidInput
from fednode.integrations.common.threads import entering, follow_threads

F = TypeVar("F", bound=Callable[..., Any])

# How many `ungoverned` blocks are open here.
OUTSIDE = ContextVar("fednode_outside", default=0)


class Ungoverned:
    # A count and no token: a generator's block may end in another context than it began in.
    def __enter__(self) -> None:
        OUTSIDE.set(OUTSIDE.get() + 1)

    def __exit__(self, *_: object) -> None:
        OUTSIDE.set(max(OUTSIDE.get() - 1, 0))

    def __call__(self, function: F) -> F:
        if not callable(function) or isinstance(function, type):
            raise InvalidInput(f"ungoverned takes a function, not {function!r:.60}")

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        # A generator's reader runs between its items, and has said nothing.
        def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            items = function(*args, **kwargs)
            resume, given = items.send, None
            while True:
                try:
                    with self:
                        item = resume(given)
                except StopIteration as done:
                    return done.value
                try:
                    resume, given = items.send, (yield item)
                except BaseException as error:
                    resume, given = items.throw, error

        async def aiterate(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            items = function(*args, **kwargs)
            resume, given = items.asend, None
            while True:
                try:
                    with self:
                        item = await resume(given)
                except StopAsyncIteration:
                    return
                try:
                    resume, given = items.asend, (yield item)
                except BaseException as error:
                    resume, given = items.athrow, error

        forms: dict[Callable[[Any], bool], Callable[..., Any]] = {
            inspect.iscoroutinefunction: acall,
            inspect.isgeneratorfunction: iterate,
            inspect.isasyncgenfunction: aiterate,
        }
        code = (function, type(function).__call__)
        form = next((form for is_it, form in forms.items() if any(map(is_it, code))), call)
        return cast("F", wraps(function)(form))


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    return entering(function, lambda: OUTSIDE.set(1)) if OUTSIDE.get() else function


@overload
def ungoverned() -> Ungoverned: ...
@overload
def ungoverned(function: F, /) -> F: ...
def ungoverned(function: Any = None, /) -> Any:
    """A block or a decorator, for code that works for no governed node or agent.

    The tasks, threads and pool work that start in it inherit that. What is governed stays so.
    """
    # A worker may be started before anything is governed.
    follow_threads(_carried)
    return Ungoverned() if function is None else Ungoverned()(function)
