"""Steps as function calls, which a second run of the program can skip."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from fednode.errors import InvalidInput, NotResumable
from fednode.graph import kinds
from fednode.graph.fields.argument_types import RECEIVER, Receiver, check_not_reserved, receiver_of
from fednode.sdk.argument_checks import fields_of
from fednode.sdk.client import secret_maskers
from fednode.sdk.concurrency import in_thread
from fednode.sdk.run import ambient
from fednode.sdk.run.recorder import Options
from fednode.sdk.run.results.restoring import failure_of, notes_of, recorded_value, result_of
from fednode.sdk.run.results.storing import ErrorResult, error_in, output_result
from fednode.sdk.run.results.streams import (
    ASYNC,
    SYNC,
    UnopenedStream,
    is_generator,
    replayed,
    snapshot,
    stream_kind,
    stream_of,
)
from fednode.sdk.run.step import Step

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")


def call_once(step: Step, work: partial[Any]) -> Any:
    if inspect.isasyncgenfunction(work):
        return UnopenedStream(partial(acall_once, step, work))
    if not step.begin():
        return _resumed(step, work)
    try:
        result = work()
        if inspect.iscoroutine(result):
            result.close()
            raise InvalidInput(
                "the function is async, and never ran", remedy="Use `await run.acall`."
            )
        if kind := stream_kind(result):
            return stream_of(step, result, kind)
        is_typed, reported = _output(step, result)
    except BaseException as error:
        step.end(error)
        raise
    step.end(reported)
    return result if is_typed or reported else _as_recorded(step, result)


async def acall_once(step: Step, work: partial[Any]) -> Any:
    if not await step.abegin():
        return _resumed(step, work)
    try:
        result = work()
        if inspect.isawaitable(result):
            result = await result
        if kind := stream_kind(result):
            return stream_of(step, result, kind)
        is_typed, reported = _output(step, result)
    except BaseException as error:
        await in_thread(partial(step.end, error), shielded=True)
        raise
    await in_thread(partial(step.end, reported), shielded=True)
    return result if is_typed or reported else _as_recorded(step, result)


def as_step(
    function: Any, name: str | None, step_for: Callable[[str, dict[str, Any]], Step]
) -> Any:
    """Wraps a function, sync or async, so that each call is a step with its arguments as fields."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(as_step(function.__func__, name, step_for))
    called = name or getattr(function, "__name__", None)
    if not callable(function) or not called:
        raise InvalidInput(f"expected a function with a name, not {function!r:.60}")
    signature = inspect.signature(function)
    receiver = _receiver_of(function, signature)
    runs_later = is_generator(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if runs_later:
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            own = {name: value for name, value in given.arguments.items() if name != receiver}
            given.arguments.update(snapshot(own))
            args, kwargs = given.args, given.kwargs
        fields = arguments_of(signature, args, kwargs)
        check_not_reserved(fields, RECEIVER)
        fields |= {RECEIVER: Receiver(fields.pop(receiver))} if receiver else _carried_by(function)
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


def fields_for(function: object, fields: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """A generator gets copies, since its caller goes on before it runs."""
    if is_generator(function):
        fields = snapshot(fields_of(fields, {}))
    if carried := _carried_by(function):
        check_not_reserved(fields_of(fields, {}), RECEIVER)
        return fields_of(fields, carried)
    return fields


def _carried_by(function: Any) -> dict[str, Receiver]:
    receiver = receiver_of(function)
    return {} if receiver is None else {RECEIVER: Receiver(receiver)}


def bound(function: Callable[..., Any], fields: Mapping[str, Any] | None) -> partial[Any]:
    if not callable(function):
        raise InvalidInput(f"expected a function, not {function!r:.60}")
    # A name that is not text is refused with the proposal, by a coded error.
    given = fields_of(fields, {}).items()
    named = {name: value for name, value in given if isinstance(name, str) and name != RECEIVER}
    return partial(function, **named)


def arguments_of(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    """By name and with defaults, so that a rule sees each value however it was passed."""
    given = signature.bind(*args, **kwargs)
    given.apply_defaults()
    fields: dict[str, Any] = {}
    for name, value in given.arguments.items():
        spread = signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD
        if spread and (twice := fields.keys() & value.keys()):
            raise InvalidInput(f"two arguments are named {min(twice)!r}")
        is_rest = signature.parameters[name].kind == inspect.Parameter.VAR_POSITIONAL
        fields.update(value if spread else {name: list(value) if is_rest else value})
    return fields


def _output(step: Step, result: Any) -> tuple[bool, ErrorResult | None]:
    reported = error_in(result)
    notes = {"returned": True} if reported else {}
    return output_result(step, secret_maskers.result(result), **notes), reported


def _resumed(step: Step, work: partial[Any]) -> Any:
    if (outcome := step.outcome) is None:
        return None
    notes = notes_of(outcome)
    try:
        # An operator's outcome has no notes.
        if kind := notes.get("stream") or _generator_kind(work):
            items, failure = recorded_value(outcome, work.func), failure_of(outcome)
            items = [] if items is None else items
            return replayed(step, kind, items, failure, returns="returns" in notes)
        return result_of(outcome, work.func)
    except NotResumable:
        step.give_back()
        raise


def _generator_kind(work: partial[Any]) -> str | None:
    if inspect.isasyncgenfunction(work):
        return ASYNC
    return SYNC if inspect.isgeneratorfunction(work) else None


def _as_recorded(step: Step, result: Any) -> Any:
    """The first run gets what a second would, where that can be: a tuple is a list in both."""
    try:
        return None if step.outcome is None else result_of(step.outcome)
    except NotResumable:
        return result


@overload
def governed(kind: F, /) -> F: ...
@overload
def governed(
    kind: str = ..., name: str | None = None, **options: Unpack[Options]
) -> Callable[[F], F]: ...
def governed(kind: Any = kinds.TOOL, name: str | None = None, **options: Unpack[Options]) -> Any:
    """Decorates a function, so that each call is a step of the enclosing run.

    Outside a run, the function raises and does not run.
    """

    def step_for(called: str, fields: dict[str, Any]) -> Step:
        run = ambient.current_run(repr(called))
        return run.step(step_kind, called, secret_maskers.arguments(step_kind, fields), **options)

    if isinstance(kind, str):
        step_kind = kind
        return lambda function: as_step(function, name, step_for)
    step_kind = kinds.TOOL
    return as_step(kind, name, step_for)


def carry(function: Callable[P, T]) -> Callable[P, T]:
    """Wraps `function` to continue this run in any thread.

    It starts from the place in the run where `carry` was called.
    """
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
