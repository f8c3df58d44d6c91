"""The async form of a blocking call, for asyncio and trio alike."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import partial, wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar

from fednode.sdk.cursor import on_our_behalf

P = ParamSpec("P")
T = TypeVar("T")

_ITEMS_PER_HOP = 16


async def in_thread(work: Callable[[], T], *, shielded: bool = False) -> T:
    """`shielded` work starts even in a task that is being cancelled."""
    import anyio.to_thread

    with on_our_behalf() as context, anyio.CancelScope(shield=shielded):
        result = await anyio.to_thread.run_sync(context.run, work)
    return result  # noqa: RET504 - a cancel scope may swallow, as far as types can tell


def awaitable(blocking: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(blocking)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(partial(blocking, *args, **kwargs))

    return call


def iterable(blocking: Callable[P, Iterator[T]]) -> Callable[P, AsyncIterator[T]]:
    @wraps(blocking)
    async def iterate(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        items = await in_thread(partial(blocking, *args, **kwargs))
        while batch := await in_thread(lambda: list(islice(items, _ITEMS_PER_HOP))):
            for item in batch:
                yield item

    return iterate
