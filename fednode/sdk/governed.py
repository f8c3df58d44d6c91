"""Plain functions as steps of whichever run encloses the call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import copy_context
from functools import wraps
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.sdk import ambient, masking
from fednode.sdk.calls import as_step
from fednode.sdk.step import Step
from fednode.sdk.trail import Options

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")


@overload
def governed(kind: F, /) -> F: ...
@overload
def governed(
    kind: str = ..., name: str | None = None, **options: Unpack[Options]
) -> Callable[[F], F]: ...
def governed(kind: Any = kinds.TOOL, name: str | None = None, **options: Unpack[Options]) -> Any:
    """`run.recorded` with no run in hand. Outside a run, the function raises and does not run."""

    def step_for(called: str, fields: dict[str, Any]) -> Step:
        run = ambient.current_run(repr(called))
        return run.step(step_kind, called, masking.arguments(step_kind, fields), **options)

    if isinstance(kind, str):
        step_kind = kind
        return lambda function: as_step(function, name, step_for)
    step_kind = kinds.TOOL
    return as_step(kind, name, step_for)


def carry(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `function` start from this run and this place in it, in whatever thread calls it."""
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise InvalidInput(
            f"carry takes a function that is not async, not {function!r:.60}",
            remedy="A task inherits its run, and needs no carrying.",
        )
    run = ambient.current_run("fednode.carry")
    context = copy_context()
    context.run(ambient.adopt, run)
    context.run(run.cursor.set, run.cursor.gathered())

    @wraps(function)
    def carried(*args: P.args, **kwargs: P.kwargs) -> T:
        return context.copy().run(function, *args, **kwargs)

    return carried
