"""A step whose result is a stream. Its outcome follows the last item, or the error.

A stream runs after its call returns, and must still run on the arguments that were judged. So a
generator gets a `snapshot` of them, and any other stream's are checked before its first read.
"""

from __future__ import annotations

import copy
import dataclasses
import gc
import inspect
import io
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from fednode.errors import FednodeError, InvalidInput, NotResumable
from fednode.graph.commitments import MAX_BODY_BYTES
from fednode.graph.fields.json_forms import Shape, is_model, to_text
from fednode.graph.fields.values import Unencodable
from fednode.sdk.client import secret_maskers
from fednode.sdk.concurrency import in_thread
from fednode.sdk.run import ambient
from fednode.sdk.run.results.storing import formed, output_form, too_large
from fednode.sdk.run.step import Step

SYNC, ASYNC = "sync", "async"


class StreamClosed(Exception):
    """The failure of a stream that its reader left before its end."""


def stream_kind(result: object) -> str | None:
    if isinstance(result, AsyncIterator):
        return ASYNC
    # A file is a handle, which is read in other ways too.
    return SYNC if isinstance(result, Iterator) and not isinstance(result, io.IOBase) else None


class StreamProgress:
    """Keeps the steps that a stream makes apart from those that its reader makes meanwhile.

    A reader stands at the same places whether the stream runs or is replayed.
    """

    def __init__(self, step: Step, kind: str) -> None:
        self._step, self._kind = step, kind
        self._is_live = step.outcome is None
        self._runs = ambient.enclosing()
        self._inner = step.cursor.get()
        self._forms: list[Any] | Unencodable = []
        self._shapes: list[Shape] = []
        self._size = 0
        self.is_over = False
        self._is_unread = self._is_live
        self._arguments = step.arguments_now() if self._is_live else None
        step.cursor.set(step.outside)

    def check_arguments(self) -> None:
        """Before the first read. An iterator that a function returns holds the caller's objects."""
        if self._is_unread:
            arguments, self._arguments, self._is_unread = self._arguments, None, False
            if self._step.arguments_now() != arguments:
                raise InvalidInput(
                    f"an argument of {self._step.node.name!r} changed after it was admitted",
                    remedy="Pass a copy, or read the stream before changing it.",
                )

    @contextmanager
    def inside(self) -> Iterator[None]:
        cursor = self._step.cursor
        outer = cursor.get()
        cursor.set(self._inner)
        try:
            with ambient.among(self._runs):
                yield
        finally:
            self._inner = cursor.get()
            cursor.set(outer)

    def add(self, item: object) -> None:
        """At once, since the reader may change the item."""
        if not self._is_live or isinstance(self._forms, Unencodable):
            return
        form, shape = formed(secret_maskers.result(item))
        self._size += len(form) + 3 if isinstance(form, str) else len(to_text(form))
        if isinstance(form, Unencodable):
            self._forms = Unencodable(f"<a stream with the item {form}>")
        elif self._size > MAX_BODY_BYTES:
            self._forms = too_large(self._forms)
        else:
            self._forms.append(form)
            self._shapes.append(shape)

    def finish(self, error: BaseException | None = None, returned: object = None) -> None:
        """The reader's next step follows the outcome, unless the reader left early."""
        if self.is_over:
            return
        self.is_over = True
        step = self._step
        if self._is_live:
            if returned is not None:
                self.add(returned)
            is_typed = isinstance(self._forms, list) and any(self._shapes)
            notes = {"stream": self._kind} | ({} if returned is None else {"returns": True})
            with self.inside():
                output_form(step, self._forms, ["list", *self._shapes] if is_typed else None, notes)
                step.end(error)
        if step.outcome is not None and not isinstance(error, StreamClosed):
            own = tuple(ref for ref in step.cursor.get().last if ref != step.ref)
            step.cursor.move_to(step.outcome, own)

    def leave(self) -> None:
        self.finish(StreamClosed("the stream was closed before its end"))

    def drop(self) -> None:
        """The collector may have stopped a commit anywhere, so then it leaves no outcome."""
        if not sys.is_finalizing() and not getattr(_COLLECTOR, "is_running", False):
            with suppress(FednodeError):
                self.leave()


_COLLECTOR = threading.local()


def _note_collection(phase: str, _info: object) -> None:
    _COLLECTOR.is_running = phase == "start"


class _Wrapper:
    _source: Any = None
    _reading: StreamProgress | None = None

    def _hold(self, source: object, reading: StreamProgress) -> None:
        self._source, self._reading = source, reading
        if _note_collection not in gc.callbacks:
            gc.callbacks.append(_note_collection)

    def __getattr__(self, name: str) -> Any:
        """Data, such as a response's headers. A method could run the stream unrecorded."""
        if callable(found := getattr(self._source, name)):
            raise AttributeError(f"a recorded stream can be read and closed, and has no {name!r}")
        return found

    def __del__(self) -> None:
        if self._reading is not None:
            self._reading.drop()


class Stream(_Wrapper):
    _reading: StreamProgress

    def __init__(self, source: Iterator[Any], reading: StreamProgress) -> None:
        self._hold(source, reading)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        reading = self._reading
        if reading.is_over:
            raise StopIteration
        try:
            reading.check_arguments()
            with reading.inside():
                item = next(self._source)
        except StopIteration as stop:
            reading.finish(returned=stop.value)
            raise
        except BaseException as error:
            reading.finish(error)
            raise
        reading.add(item)
        return item

    def close(self) -> None:
        try:
            with self._reading.inside():
                getattr(self._source, "close", lambda: None)()
        finally:
            self._reading.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()


class AsyncStream(_Wrapper):
    def __init__(self, source: AsyncIterator[Any], reading: StreamProgress) -> None:
        self._hold(source, reading)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        reading = self._reading
        if reading is None or reading.is_over:
            raise StopAsyncIteration
        try:
            reading.check_arguments()
            with reading.inside():
                item = await anext(self._source)
        except BaseException as error:
            failure = None if isinstance(error, StopAsyncIteration) else error
            await in_thread(partial(reading.finish, failure), shielded=True)
            raise
        reading.add(item)
        return item

    async def aclose(self) -> None:
        if (reading := self._reading) is None:
            return
        close = getattr(self._source, "aclose", None) or getattr(self._source, "close", None)
        try:
            with reading.inside():
                if close is not None and inspect.isawaitable(closing := close()):
                    await closing
        finally:
            await in_thread(reading.leave, shielded=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.aclose()


class UnopenedStream(AsyncStream):
    """For an async generator, whose call cannot wait for an admission. Its first read does."""

    def __init__(self, admit: Callable[[], Awaitable[AsyncStream]]) -> None:
        self._admit: Callable[[], Awaitable[AsyncStream]] | None = admit
        self._runs = ambient.enclosing()

    async def __anext__(self) -> Any:
        admit, self._admit = self._admit, None
        if admit is not None:
            with ambient.among(self._runs):
                opened = await admit()
            self._source, self._reading, opened._reading = opened._source, opened._reading, None
        return await super().__anext__()

    async def aclose(self) -> None:
        self._admit = None
        await super().aclose()


def stream_of(step: Step, source: Any, kind: str) -> Stream | AsyncStream:
    return (Stream if kind == SYNC else AsyncStream)(source, StreamProgress(step, kind))


def replayed(
    step: Step, kind: str, items: Any, failure: Exception | None, *, returns: bool
) -> Stream | AsyncStream:
    if not isinstance(items, list):
        raise NotResumable(f"the recorded result of {step.ref} is not a list of a stream's items")
    returned = items.pop() if returns else None

    def replay() -> Generator[Any, None, Any]:
        yield from items
        if failure is not None:
            raise failure
        return returned

    return stream_of(step, replay() if kind == SYNC else _Awaited(replay()), kind)


class _Awaited:
    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    async def __anext__(self) -> Any:
        for item in self._items:
            return item
        raise StopAsyncIteration


def is_generator(function: Any) -> bool:
    """Also behind a decorator."""
    return any(
        inspect.isgeneratorfunction(one) or inspect.isasyncgenfunction(one)
        for one in (function, inspect.unwrap(function))
    )


def snapshot(value: Any) -> Any:
    """Copies what a field would record. The rest, such as a private attribute, is shared."""
    try:
        return _copy(value, {})
    except (RecursionError, AttributeError):
        # It has no form either, so its step is never admitted.
        return value


def _copy(value: Any, made: dict[int, Any]) -> Any:
    if id(value) in made:
        return made[id(value)]
    kind = type(value)
    new: Any
    if dataclasses.is_dataclass(kind):
        new = copy.copy(value)
        for field in dataclasses.fields(kind):
            object.__setattr__(new, field.name, _copy(getattr(value, field.name), made))
    elif is_model(kind):
        new = copy.copy(value)
        for held in (vars(new), new.model_extra or {}):
            held.update({name: _copy(part, made) for name, part in held.items()})
    elif isinstance(value, dict | list | deque):
        new = copy.copy(value)
        for at, part in value.items() if isinstance(value, dict) else enumerate(value):
            if (copied := _copy(part, made)) is not part:
                new[at] = copied
    elif kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        new = getattr(kind, "_make", tuple)([_copy(part, made) for part in value])
    elif isinstance(value, set | bytearray):
        new = copy.copy(value)
    else:
        return value
    made[id(value)] = new
    return new
