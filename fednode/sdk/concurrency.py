"""Blocking calls that nothing can stop halfway, and their async forms for asyncio and trio.

Python raises a signal's exception in the main thread, between any two instructions, and asyncio
cancels a task at any `await`. So another thread does the work, as an errand, and either of those
ends only the wait for it.
"""

from __future__ import annotations

import _thread
import math
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial, wraps
from itertools import islice
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from fednode.errors import Closed, FednodeError
from fednode.processes import in_children
from fednode.sdk.run.cursor import on_our_behalf

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
P = ParamSpec("P")

# How long a caller that gives up waits for its errand, so that its next call finds it settled.
GRACE_SECONDS = 1.0
# A signal that comes just before a wait does not end it, nor does any on Windows.
_SIGNAL_SECONDS = 0.1
_ITEMS_PER_HOP = 16
_RECORDERS = 40

_LOOP: ContextVar[AbstractEventLoop | None] = ContextVar("fednode_loop", default=None)


class _Current(threading.local):
    errand: Errand[Any] | None = None


_CURRENT = _Current()


class Errand(Generic[T]):
    """If it `admits`, it runs no step's block, and so an abandoned step has not begun."""

    def __init__(self, work: Callable[[], T], context: Context, *, admits: bool = False) -> None:
        self._work, self._context = work, context
        self._turn = threading.Lock()
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self._has_run = False
        self.is_abandoned = False
        self.withdrawals: list[Callable[[], object]] | None = [] if admits else None

    def run(self) -> None:
        """Does the work once, however often it is called."""
        with self._turn:
            if self.is_abandoned or self._has_run:
                return
            self._has_run, outer, _CURRENT.errand = True, _CURRENT.errand, self
            try:
                self._results.append(self._context.run(self._work))
            except BaseException as error:
                self._errors.append(error)
            finally:
                _CURRENT.errand = outer

    def result(self) -> T:
        if self._errors:
            # An error that stayed here would keep itself and its frames alive.
            raise self._errors.pop()
        return self._results.pop()

    def settle(self) -> None:
        """Once it is abandoned: waits for any work under way, and ends what that admitted."""
        with self._turn:
            # An executor that cannot start a thread has queued this call, and it is made again.
            while self.withdrawals:
                withdraw = self.withdrawals.pop(0)
                # The step is then in doubt, which is safe.
                with suppress(FednodeError):
                    self._context.run(withdraw)


def if_abandoned(withdraw: Callable[[], object]) -> None:
    """For a step that was just admitted: ends it, if its caller has stopped waiting."""
    if (errand := _CURRENT.errand) is not None and errand.withdrawals is not None:
        errand.withdrawals.append(withdraw)


def is_abandoned() -> bool:
    """Nobody waits any longer for the work that this thread is doing."""
    return (errand := _CURRENT.errand) is not None and errand.is_abandoned


def is_exposed() -> bool:
    """A signal could stop this thread, and there are others to do its work."""
    is_main = threading.get_ident() == threading.main_thread().ident
    return is_main and _CURRENT.errand is None and not sys.is_finalizing()


def sheltered(work: Callable[[], T]) -> T:
    return wait_for(Errand(work, copy_context())) if is_exposed() else work()


def sheltered_items(items: Iterator[T]) -> Iterator[T]:
    """None of the items is None."""
    while (item := sheltered(partial(next, items, None))) is not None:
        yield item


def wait_for(errand: Errand[T], *, must_run: bool = False) -> T:
    try:
        done = _HELPERS.start(errand.run)
        while not done.acquire(timeout=_SIGNAL_SECONDS):
            pass
    except BaseException:
        if not must_run:
            errand.is_abandoned = True
        _HELPERS.start(errand.run if must_run else errand.settle).acquire(timeout=GRACE_SECONDS)
        raise
    return errand.result()


class _Helpers:
    """Made of calls that are atomic. `Thread.start` and an executor take locks in Python."""

    def __init__(self) -> None:
        self.forget()
        in_children(self, _Helpers.forget)

    def forget(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], None], threading.Lock]] = SimpleQueue()
        self._idle: list[None] = []

    def start(self, work: Callable[[], None]) -> threading.Lock:
        """The lock is released once the work has ended."""
        done = threading.Lock()
        done.acquire()
        if self._idle:
            self._idle.pop()
        else:
            try:
                _thread.start_new_thread(self._serve, ())
            except RuntimeError:
                # The program is ending, or may have no more threads.
                work()
                done.release()
                return done
        self._queue.put((work, done))
        return done

    def _serve(self) -> None:
        while True:
            work, done = self._queue.get()
            try:
                work()
            finally:
                del work
                self._idle.append(None)
                done.release()


_HELPERS = _Helpers()


async def in_thread(work: Callable[[], T], *, shielded: bool = False) -> T:
    """`shielded` work is done whatever becomes of the task, and a cancellation waits for it."""
    import anyio.to_thread

    with on_our_behalf() as context:
        context.run(_LOOP.set, _asyncio_loop())
        if not shielded:
            return await anyio.to_thread.run_sync(context.run, work)
        errand = Errand(work, context)
        await _outlast(_begin(errand.run))
        return errand.result()


async def waiting_in_thread(wait: Callable[[], T]) -> T:
    """For a wait that changes nothing. It takes no other call's thread, and can be cancelled."""
    import anyio.to_thread

    with on_our_behalf() as context:
        return await anyio.to_thread.run_sync(
            context.run, wait, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )


def admitted(admit: Callable[[], T], *withdrawals: Callable[[], object]) -> T:
    """The blocking form of `admitting`, which a signal stops as a cancellation does that."""
    if not is_exposed():
        return admit()
    with on_our_behalf() as context:
        return wait_for(_admission(admit, context, withdrawals))


async def admitting(admit: Callable[[], T], *withdrawals: Callable[[], object]) -> T:
    """For work that admits a step. If the task is cancelled, the step ends as never begun.

    `withdrawals` end what was admitted earlier, even if the work never starts.
    """
    import anyio.lowlevel
    import anyio.to_thread

    with on_our_behalf() as context:
        context.run(_LOOP.set, _asyncio_loop())
        errand = _admission(admit, context, withdrawals)
        try:
            await anyio.to_thread.run_sync(errand.run)
            await anyio.lowlevel.checkpoint_if_cancelled()
        except BaseException as error:
            errand.is_abandoned = True
            settling = _begin(errand.settle)
            if not isinstance(error, GeneratorExit):
                await _outlast(settling, GRACE_SECONDS)
            raise
        return errand.result()


def awaitable(
    blocking: Callable[P, T], *, shielded: bool = False
) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(blocking)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(partial(blocking, *args, **kwargs), shielded=shielded)

    return call


def awaitable_admission(blocking: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(blocking)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await admitting(partial(blocking, *args, **kwargs))

    return call


def iterable(blocking: Callable[P, Iterator[T]]) -> Callable[P, AsyncIterator[T]]:
    @wraps(blocking)
    async def iterate(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        items = await in_thread(partial(blocking, *args, **kwargs))
        while batch := await in_thread(lambda: list(islice(items, _ITEMS_PER_HOP))):
            for item in batch:
                yield item

    return iterate


def on_callers_loop(pending: Coroutine[Any, Any, T]) -> T:
    """From work that an asyncio task has given to a thread."""
    import asyncio

    if (loop := _LOOP.get()) is not None and not loop.is_closed():
        running = asyncio.run_coroutine_threadsafe(pending, loop)
        while loop.is_running() or running.done():
            if wait([running], GRACE_SECONDS).done:
                return running.result()
        running.cancel()
    else:
        pending.close()
    raise Closed("no event loop is running for this async call", remedy="Call the async form.")


def _admission(
    admit: Callable[[], T], context: Context, withdrawals: Iterable[Callable[[], object]]
) -> Errand[T]:
    errand = Errand(admit, context, admits=True)
    errand.withdrawals = list(withdrawals)
    return errand


@cache
def _recorders() -> ThreadPoolExecutor:
    """Not anyio's threads, for which an outcome would queue behind any other work."""
    pool = ThreadPoolExecutor(_RECORDERS, thread_name_prefix="fednode-outcome")
    in_children(pool, lambda _: _recorders.cache_clear())
    return pool


def _begin(work: Callable[[], None]) -> Future[None]:
    """With no `await` on the way. The program's exit waits for the work."""
    try:
        return _recorders().submit(work)
    except RuntimeError:
        # The program is ending, or may have no more threads.
        done: Future[None] = Future()
        work()
        done.set_result(None)
        return done


async def _outlast(running: Future[None], seconds: float = math.inf) -> None:
    """Waits for the work, and only then lets a cancellation through."""
    import anyio

    if (loop := _asyncio_loop()) is None:
        import trio

        ended, token = trio.Event(), trio.lowlevel.current_trio_token()
        running.add_done_callback(lambda _: _tell(token.run_sync_soon, ended.set))
        with trio.move_on_after(seconds, shield=True):
            await ended.wait()
        return
    import asyncio

    # Not a task, which the loop's shutdown would cancel too.
    done, cancelled = asyncio.Event(), None
    running.add_done_callback(lambda _: _tell(loop.call_soon_threadsafe, done.set))
    timer = loop.call_later(seconds, done.set) if seconds < math.inf else None
    # This shield stops anyio's own cancellations, but not asyncio's.
    with anyio.CancelScope(shield=True):
        while not done.is_set():
            try:
                await done.wait()
            except asyncio.CancelledError as error:
                cancelled = error
    if timer is not None:
        timer.cancel()
    if cancelled is not None:
        raise cancelled


def _tell(soon: Callable[[Callable[[], None]], object], news: Callable[[], None]) -> None:
    # The loop may have ended.
    with suppress(RuntimeError):
        soon(news)


def _asyncio_loop() -> AbstractEventLoop | None:
    asyncio = sys.modules.get("asyncio")
    try:
        task = asyncio and asyncio.current_task()
    except RuntimeError:
        return None
    return task.get_loop() if task else None
