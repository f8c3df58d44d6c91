"""Steps as function calls, which a second run of the program can skip."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from fednode.errors import InvalidInput, LimitExceeded, NotResumable
from fednode.graph.values import Unencodable
from fednode.sdk.awaiting import in_thread
from fednode.sdk.resuming import RESULT_FIELD, result_of
from fednode.sdk.step import Step


def call_once(step: Step, work: Callable[[], Any]) -> Any:
    if not step.begin():
        return _resumed(step)
    try:
        result = work()
        if inspect.iscoroutine(result):
            result.close()
            raise InvalidInput(
                "the function is async, and never ran", remedy="Use `await run.acall`."
            )
        output_result(step, result)
    except BaseException as error:
        step.end(error)
        raise
    step.end()
    return _as_recorded(step, result)


async def acall_once(step: Step, work: Callable[[], Any]) -> Any:
    if not await in_thread(step.begin):
        return _resumed(step)
    try:
        result = work()
        if inspect.isawaitable(result):
            result = await result
        output_result(step, result)
    except BaseException as error:
        await in_thread(partial(step.end, error), shielded=True)
        raise
    await in_thread(step.end, shielded=True)
    return _as_recorded(step, result)


def as_step(
    function: Any, name: str | None, step_for: Callable[[str, dict[str, Any]], Step]
) -> Any:
    """Wraps a function, sync or async, so that each call is a step with its arguments as fields."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(as_step(function.__func__, name, step_for))
    called = name or getattr(function, "__name__", None)
    if not callable(function) or not called:
        raise InvalidInput(f"expected a function with a name, not {function!r:.60}")
    check_not_lazy(function)
    signature = inspect.signature(function)
    receiver = _receiver_of(function, signature)

    def call(*args: Any, **kwargs: Any) -> Any:
        fields = arguments_of(signature, args, kwargs)
        fields.pop(receiver, None)
        return once(step_for(called, fields), partial(function, *args, **kwargs))

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    is_async = inspect.iscoroutinefunction(function)
    once = acall_once if is_async else call_once
    return wraps(function)(acall if is_async else call)


def _receiver_of(function: Callable[..., Any], signature: inspect.Signature) -> str:
    """A method's `self` or `cls`, which is no field."""
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    first = next(iter(signature.parameters), "")
    return first if first in ("self", "cls") and owner and not owner.endswith("<locals>") else ""


def bound(function: Callable[..., Any], fields: Mapping[str, Any] | None) -> Callable[[], Any]:
    if not callable(function):
        raise InvalidInput(f"expected a function, not {function!r:.60}")
    check_not_lazy(function)
    return lambda: function(**(fields or {}))


def arguments_of(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    """By name and with defaults, so that a rule sees each value however it was passed."""
    given = signature.bind(*args, **kwargs)
    given.apply_defaults()
    fields: dict[str, Any] = {}
    for name, value in given.arguments.items():
        spread = signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD
        if spread and (twice := fields.keys() & value.keys()):
            raise InvalidInput(f"two arguments are named {min(twice)!r}")
        fields.update(value if spread else {name: value})
    return fields


def check_not_lazy(function: Callable[..., Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInput(
            "a generator would do its work after its step had ended",
            remedy="Return a list, or consume it inside `with run.step(...)`.",
        )


def output_result(step: Step, result: Any) -> None:
    try:
        step.output({RESULT_FIELD: result})
    except LimitExceeded:
        # The effect has happened, so the step must not be recorded as failed.
        step.output({RESULT_FIELD: Unencodable(f"<a {type(result).__name__} too large to store>")})


def _resumed(step: Step) -> Any:
    try:
        return _recorded(step)
    except NotResumable:
        step.give_back()
        raise


def _recorded(step: Step) -> Any:
    return None if step.outcome is None else result_of(step.outcome)


def _as_recorded(step: Step, result: Any) -> Any:
    """The first run gets what a second would, where that can be: a tuple is a list in both."""
    try:
        return _recorded(step)
    except NotResumable:
        return result
