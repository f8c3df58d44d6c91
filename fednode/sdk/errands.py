"""Work that another thread does, so that nothing can stop it halfway.

Python raises a signal's exception in the main thread, between any two instructions, and asyncio
cancels a task at any `await`. Either ends only the wait for an errand.
"""

from __future__ import annotations

import _thread
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from fednode.errors import FednodeError
from fednode.processes import in_children

T = TypeVar("T")

# How long a caller that gives up waits for its errand, so that its next call finds it settled.
GRACE_SECONDS = 1.0
# A signal that comes just before a wait does not end it, nor does any on Windows.
_SIGNAL_SECONDS = 0.1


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
